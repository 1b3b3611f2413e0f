# A size sweep at each rank count.
program: allreduce
