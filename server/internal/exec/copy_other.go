//go:build !amd64

package exec

func storeLines(dst, src []byte) { copy(dst, src) }
