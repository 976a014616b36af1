//go:build linux && system

package e2e

import (
	"context"
	"strings"
	"testing"
)

// It needs no privileges, but the whole machine: it does not run in parallel.
func TestRunOf128Ranks(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	b := bed{t, ctx}
	// With dozens of ranks to a core and other tests beside them, a rank can go unscheduled for seconds.
	p := b.launch("-n 128", `exec $rank join 'allreduce 64K' close exit`, "RANKMESH_FAILURE_TIMEOUT=30s")
	b.ends(p, 0)
	if got := strings.Count(p.Output(), `"What":"reduced"`); got != 128 {
		t.Errorf("%d ranks reduced, not 128; the first failure: %s", got, b.await(p, `"failed".*`)[0])
	}
}
