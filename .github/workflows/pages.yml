# Publishes the sites of the records in analyses/. No model runs. docs/report.md says how to turn it on.
name: Pages

on:
  push:
    branches: [main]
    paths:
      - analyses/**
      - quarto_report/**
      - src/mapdiff/legacy/**
      - src/mapdiff/report/**
      - validation/results/**
      - .ci/pages
      - .github/workflows/pages.yml
  workflow_dispatch:
    inputs:
      study:
        description: The record in analyses/ to put in front, if not the usual one

permissions:
  contents: read

concurrency: pages

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install, with torch's CPU build in place of its several GB of CUDA
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps --constraint requirements.txt --index-url https://download.pytorch.org/whl/cpu torch
          make setup
      - name: Verify the records and render their sites
        run: .ci/pages "$RUNNER_TEMP/pages" "$STUDY"
        env:
          STUDY: ${{ inputs.study }}
      - uses: actions/upload-pages-artifact@v4
        with:
          path: ${{ runner.temp }}/pages

  deploy:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
