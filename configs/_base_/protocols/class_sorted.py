protocol = dict(order='class_sorted')
