package meshtest_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/meshtest"
)

// recorder keeps the failures that a test would have had.
type recorder struct {
	testing.TB
	failures strings.Builder
}

func (r *recorder) Errorf(format string, args ...any) { fmt.Fprintf(&r.failures, format+"\n", args...) }

func TestRunGivesEachRankItsPlaceWhateverTheVariables(t *testing.T) {
	t.Setenv("RANKMESH_SIZE", "nonsense")
	t.Setenv("RANKMESH_TARGET", "127.0.0.1:1")
	var seen atomic.Int64
	meshtest.Run(t, 12, func(_ context.Context, c *client.Comm) error {
		seen.Or(1 << c.Rank())
		if name := c.Members()[c.Rank()].Name; name != fmt.Sprint("rank-", c.Rank()) {
			return fmt.Errorf("its name is %s", name)
		}
		return nil
	})
	if seen.Load() != 1<<12-1 {
		t.Errorf("ranks seen: %b", seen.Load())
	}
}

func TestErrorsPanicsAndDeadlocksFailTheTest(t *testing.T) {
	for want, f := range map[string]func(context.Context, *client.Comm) error{
		"rank 1: no luck": func(context.Context, *client.Comm) error { return errors.New("no luck") },
		"panic: oops":     func(context.Context, *client.Comm) error { panic("oops") },
		"deadline exceeded": func(ctx context.Context, c *client.Comm) error {
			_, err := client.Recv(ctx, c, []int{0}, 1-c.Rank(), 0)
			return err
		},
	} {
		r := &recorder{TB: t}
		limit := time.Minute
		if want == "deadline exceeded" {
			limit = 300 * time.Millisecond
		}
		meshtest.Run(r, 2, f, meshtest.Timeout(limit))
		if !strings.Contains(r.failures.String(), want) {
			t.Errorf("want a failure with %q, got %q", want, r.failures.String())
		}
	}
}

func TestAnAddedRankEntersAtAReform(t *testing.T) {
	cluster := meshtest.New(t, 2)
	barrier := func(ctx context.Context, c *client.Comm) error { return client.Barrier(ctx, c) }
	cluster.Go(func(ctx context.Context, c *client.Comm) (err error) {
		if c.Rank() == 0 {
			cluster.Add(barrier)
		}
		for c.Size() < 3 {
			if c, err = c.Reform(ctx); err != nil {
				return err
			}
		}
		return barrier(ctx, c)
	})
	cluster.Wait()
}
