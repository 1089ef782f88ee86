project:
  type: default
  output-dir: _site

format:
  html:
    # Quarto's themes and search load modules and JSON, which browsers refuse to a page opened from a folder.
    minimal: true
    theme: none
    lang: en
    html-table-processing: none
    html-math-method: plain
    include-in-header:
      text: |
        <link rel="icon" href="data:,">
        <link rel="stylesheet" href="assets/report.css">
        <script src="assets/browse.js"></script>
