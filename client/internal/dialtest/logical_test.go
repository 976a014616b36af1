package dialtest

import (
	"context"
	"fmt"
	"math/bits"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/colls"
)

func TestLogicalOperatorsBesideJoinRanks(t *testing.T) {
	all, some, odd := func(n int) bool { return n == 3 }, func(n int) bool { return n > 0 }, func(n int) bool { return n%2 == 1 }
	cases := []struct {
		name string
		want func(trues int) bool
	}{{"MPI_LAND", all}, {"lor", some}, {"logical_xor", odd}, {"bitand", all}, {"bitor", some}, {"bitxor", odd}}
	mixed(t, 3, func(ctx context.Context, c *client.Comm) error {
		for _, test := range cases {
			op, err := colls.ParseOp(test.name)
			if err != nil {
				return err
			}
			flags := make([]bool, 43) // element i holds bit r of i on rank r
			for i := range flags {
				flags[i] = i>>c.Rank()&1 == 1
			}
			if err := client.Allreduce(ctx, c, flags, flags, op); err != nil {
				return err
			}
			for i, got := range flags {
				if got != test.want(bits.OnesCount(uint(i%8))) {
					return fmt.Errorf("%s of the bits %03b is %v", test.name, i%8, got)
				}
			}
		}
		return nil
	})
}
