protocol = dict(order='dirichlet', concentration=0.1)
