package main

import (
	"context"
	"slices"
	"strings"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/meshtest"
)

// sortOn returns each rank's records and the fingerprint that each computed.
func sortOn(t *testing.T, ranks, count int) ([][]record, []uint64) {
	parts, sums := make([][]record, ranks), make([]uint64, ranks)
	meshtest.Run(t, ranks, func(ctx context.Context, c *client.Comm) (err error) {
		if parts[c.Rank()], err = sampleSort(ctx, c, generate(c, count)); err == nil {
			_, sums[c.Rank()], err = fingerprint(ctx, c, parts[c.Rank()])
		}
		return err
	})
	return parts, sums
}

func TestAnyNumberOfRanksGivesTheOrderOfOne(t *testing.T) {
	for _, count := range []int{0, 3, 20_000} {
		alone, sum := sortOn(t, 1, count)
		if len(alone[0]) != count || !slices.IsSortedFunc(alone[0], compare) {
			t.Fatalf("one rank did not sort %d records", count)
		}
		for _, ranks := range []int{2, 5, 8} {
			parts, sums := sortOn(t, ranks, count)
			if !slices.Equal(slices.Concat(parts...), alone[0]) || !slices.Equal(sums, slices.Repeat(sum, ranks)) {
				t.Errorf("%d records come out differently on %d ranks", count, ranks)
			}
			for rank, part := range parts {
				if len(part) > 1+count/ranks*5/4 {
					t.Errorf("rank %d of %d holds %d of %d records", rank, ranks, len(part), count)
				}
			}
		}
	}
}

func TestANegativeCountNamesTheFlag(t *testing.T) {
	if err := run(t.Context(), -1); err == nil || !strings.Contains(err.Error(), "-records") {
		t.Errorf("got %v", err)
	}
}
