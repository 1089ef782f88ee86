# Publishes the site of a record in analyses/. No model runs. docs/report.md says how to turn it on.
name: Pages

on:
  push:
    branches: [main]
    paths:
      - analyses/**
      - quarto_report/**
      - src/mapdiff/report/**
      - validation/results/**
      - .github/workflows/pages.yml
  workflow_dispatch:
    inputs:
      study:
        description: The record's folder in analyses/
        default: smollm2

permissions:
  contents: read

concurrency: pages

env:
  STUDY: ${{ inputs.study || 'smollm2' }}

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # the site names the commit of its record
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install, with torch's CPU build in place of its several GB of CUDA
        run: |
          python -m venv .venv
          .venv/bin/pip install --no-deps --constraint requirements.txt --index-url https://download.pytorch.org/whl/cpu torch
          make setup
      - name: Verify the record and render its site
        run: .venv/bin/mapdiff report "analyses/$STUDY"
        env:
          HF_HUB_OFFLINE: "1"
      - uses: actions/upload-pages-artifact@v4
        with:
          path: analyses/${{ env.STUDY }}/site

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
