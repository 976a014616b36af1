package wire

import (
	"math/bits"
	"sync"
)

const largestPooled = 21 // as a power of two: a chunk with its framing fits

// pool lends buffers without clearing them, since only what has been filled in
// is ever used. It serves gRPC too.
type pool struct{}

var bySize [largestPooled + 1]sync.Pool

func sizeClass(n int) int { return bits.Len(uint(max(n, 1) - 1)) }

func (pool) Get(n int) *[]byte {
	class := sizeClass(n)
	if class > largestPooled {
		return new(make([]byte, n))
	}
	b, ok := bySize[class].Get().(*[]byte)
	if !ok {
		b = new(make([]byte, 1<<class))
	}
	*b = (*b)[:n]
	return b
}

func (pool) Put(b *[]byte) {
	if class := sizeClass(cap(*b)); class <= largestPooled && cap(*b) == 1<<class {
		bySize[class].Put(b)
	}
}
