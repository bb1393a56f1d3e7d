name: digits
channels: 1
