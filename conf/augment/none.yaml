steps: []
