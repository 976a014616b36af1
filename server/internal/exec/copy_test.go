package exec

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/rankmesh/rankmesh/internal/plan"
)

func TestUncachedCopyAtEveryAlignment(t *testing.T) {
	src := make([]byte, maxStint+4*cacheLine)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	for _, n := range []int{0, 1, cacheLine - 1, cacheLine, 2*cacheLine + 1, maxStint + 2*cacheLine} {
		for at := range cacheLine + 1 {
			got, want := make([]byte, n+2*cacheLine), make([]byte, n+2*cacheLine)
			copyUncached(got[at:at+n], src[3:3+n])
			if copy(want[at:], src[3:3+n]); !bytes.Equal(got, want) {
				t.Fatalf("wrong copy of %d bytes to offset %d", n, at)
			}
		}
	}
}

func TestALongResultBypassesTheCache(t *testing.T) {
	tasks := swap([2][]int{{7, minUncached + 1}, {9}})
	if worthBypassingCache(tasks[0]) || !worthBypassingCache(tasks[1]) {
		t.Error("want it for the long result alone")
	}
	if err := newWorld(2, false).run(t.Context(), plan.DefaultChunk, tasks); err != nil {
		t.Fatal(err)
	}
	checkSwapped(t, tasks)
}
