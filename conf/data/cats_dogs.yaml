name: cats_dogs
test_share_of_val: 0.2
