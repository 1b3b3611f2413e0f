# A size sweep at each rank count. For several collectives: op=all_reduce,all_gather
program: collectives
