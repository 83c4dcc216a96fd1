# The site shows each notebook with its stored outputs. Rendering runs no cell.
project:
  type: website
  output-dir: _site
  render:
    - nbs/index.ipynb # the first is the home page
    - "nbs/**/*.ipynb"
    - "nbs/**/*.qmd"

execute:
  enabled: false

ipynb-filters:
  - scripts/quarto_filter.py

website:
  title: rag_circuits
  description: See, from inside a language model, why a retrieval-augmented answer went wrong.
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 2
    contents:
      - nbs/index.ipynb
      - section: Guides
        contents: "nbs/guides/*"
      - section: Paper
        contents: "nbs/paper/*"
      - section: Experiments
        contents: "nbs/experiments/*"
      - section: Library
        contents: "nbs/api/**"

format:
  html:
    theme: [default, scripts/site.scss]
    highlight-style: github
    html-math-method: mathml
    toc: true
    grid:
      sidebar-width: 280px
      body-width: 940px
      margin-width: 200px
