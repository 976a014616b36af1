package uncached

// storeLines copies to one or more whole cache lines, with non-temporal stores.
//
//go:noescape
func storeLines(dst, src []byte)
