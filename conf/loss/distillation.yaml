_target_: fieldguide.training.distillation.DistillationLoss
teacher: ??? # the directory of a finished run
temperature: 4.0
alpha: 0.5 # the weight of the teacher's term
trust: false # allow a teacher of your own code
