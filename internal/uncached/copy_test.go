package uncached

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestCopyAtEveryAlignment(t *testing.T) {
	src := make([]byte, maxStint+4*cacheLine)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	for _, n := range []int{0, 1, cacheLine - 1, cacheLine, 2*cacheLine + 1, maxStint + 2*cacheLine} {
		for at := range cacheLine + 1 {
			got, want := make([]byte, n+2*cacheLine), make([]byte, n+2*cacheLine)
			if Copy(got[at:], src[3:3+n]) != copy(want[at:], src[3:3+n]) || !bytes.Equal(got, want) {
				t.Fatalf("wrong copy of %d bytes to offset %d", n, at)
			}
		}
	}
}
