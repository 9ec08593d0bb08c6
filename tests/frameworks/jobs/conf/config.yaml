lr: 0.01
resume: null
