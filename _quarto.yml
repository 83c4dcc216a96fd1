# The site shows each notebook with its stored outputs. Rendering runs no cell.
project:
  type: website
  output-dir: _site
  render:
    - nbs/index.ipynb # the first is the home page
    - "nbs/**/*.ipynb"
    - "nbs/**/*.qmd"
  post-render: scripts/colab.py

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
    collapse-level: 1
    contents:
      - nbs/index.ipynb
      - nbs/paper/00_article.ipynb
      - nbs/paper/01_claims.ipynb
      - section: Guides
        contents:
          - nbs/guides/01_logs.qmd
          - nbs/guides/02_traces.qmd
          - nbs/guides/03_verdicts.qmd
          - nbs/guides/04_fix.qmd
          - nbs/guides/05_teams.qmd
          - nbs/guides/06_route.qmd
          - nbs/guides/07_models.qmd
          - nbs/guides/08_detect_and_steer.ipynb
          - nbs/guides/09_case_study.ipynb
          - nbs/guides/10_performance.ipynb
          - nbs/guides/11_reproduce.qmd
          - nbs/guides/12_provenance.ipynb
          - nbs/guides/13_departures.qmd
          - nbs/guides/14_architecture.qmd
      - nbs/guides/15_reference.qmd
      - nbs/guides/16_glossary.qmd
      - section: Why RAG Fails
        contents:
          - nbs/paper/02_structure.ipynb
          - nbs/paper/03_layers.ipynb
          - nbs/paper/04_routing.ipynb
          - nbs/paper/05_detection.ipynb
          - nbs/paper/06_control.ipynb
          - nbs/paper/07_pruning.ipynb
          - nbs/paper/10_transcoders.ipynb
          - nbs/paper/11_agreement.ipynb
      - section: Anchored Confabulation
        contents:
          - nbs/paper/12_retrieval.ipynb
          - nbs/paper/13_phc.ipynb
          - nbs/paper/14_injection.ipynb
          - nbs/paper/15_threshold_law.ipynb
          - nbs/paper/16_router.ipynb
      - section: Both papers
        contents:
          - nbs/paper/20_models.ipynb
          - nbs/paper/21_joint.ipynb
      - section: Checks of the tool
        contents:
          - nbs/paper/08_blame.ipynb
          - nbs/paper/22_circuits.ipynb
          - nbs/paper/17_diagnosis.ipynb
          - nbs/paper/18_risk.ipynb
          - nbs/paper/19_repair.ipynb
          - nbs/paper/09_judge.ipynb
      - section: Experiments
        contents: "nbs/experiments/*"
      - section: Source of the library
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
