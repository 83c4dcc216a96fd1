# Renders the site from the notebooks' stored outputs, checks its links, and pushes it to the branch gh-pages.
# In the repository's settings, set Pages to deploy from that branch. Colab opens the tour from it too.
name: Site

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: write

concurrency:
  group: site
  cancel-in-progress: true

jobs:
  publish:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: quarto-dev/quarto-actions/setup@v2
      - run: python -m pip install nbformat nbclient pyyaml
      - run: quarto render
      - run: quarto render nbs/paper/00_article.ipynb --to typst
      - run: python scripts/check_links.py _site
      - name: Push to gh-pages
        working-directory: _site
        env:
          TOKEN: ${{ github.token }}
        run: |
          touch .nojekyll
          git init --quiet --initial-branch gh-pages
          git add --all
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com \
            commit --quiet --message "Render $GITHUB_SHA"
          git push --force "https://x-access-token:$TOKEN@github.com/$GITHUB_REPOSITORY.git" gh-pages
