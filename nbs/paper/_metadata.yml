# A reader comes for the findings, so the code that draws them starts folded.
code-fold: true
