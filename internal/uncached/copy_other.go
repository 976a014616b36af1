//go:build !amd64

package uncached

func storeLines(dst, src []byte) { copy(dst, src) }
