package kernel

func accelerate(s *Set) *Set { return s }
