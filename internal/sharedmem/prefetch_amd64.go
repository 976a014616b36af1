package sharedmem

// Prefetch starts to bring b into this core's cache. It is only a hint.
//
//go:noescape
func Prefetch(b []byte)

// PrefetchForWrite also takes b from other cores' caches, so that a later write need not.
//
//go:noescape
func PrefetchForWrite(b []byte)
