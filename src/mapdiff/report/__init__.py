"""The Quarto site. It only reads artifacts."""
