// Package uncached copies past the processor's caches. Ordinary stores first fetch
// each line that they overwrite, in vain if it is not read before it is evicted.
package uncached

import "github.com/rankmesh/rankmesh/internal/unsafeslice"

const (
	// MinBytes is the shortest buffer that would not stay in the cache anyway.
	MinBytes = 8 << 20

	cacheLine = 64
	// maxStint bounds a call into assembly, which the scheduler cannot interrupt.
	maxStint = 256 << 10
)

// Copy is the built-in copy, for slices that do not overlap.
func Copy(dst, src []byte) int {
	total := min(len(dst), len(src))
	n := copy(dst, src[:min(total, int(-unsafeslice.Addr(dst)%cacheLine))])
	for total-n >= cacheLine {
		end := n + min(total-n, maxStint)&^(cacheLine-1)
		storeLines(dst[n:end], src[n:end])
		n = end
	}
	return n + copy(dst[n:], src[n:])
}
