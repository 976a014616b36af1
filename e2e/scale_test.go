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
	p := b.launch("-n 128", `exec $rank join 'allreduce 64K' close exit`)
	b.ends(p, 0)
	if got := strings.Count(p.Output(), `"What":"reduced"`); got != 128 {
		t.Error(p.Errorf("has %d ranks that reduced, not 128", got))
	}
}
