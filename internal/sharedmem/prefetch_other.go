//go:build !amd64

package sharedmem

// Prefetch does nothing here.
func Prefetch([]byte) {}

// PrefetchForWrite does nothing here.
func PrefetchForWrite([]byte) {}
