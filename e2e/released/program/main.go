// Program is a user's program. The tests build it against the last release and
// against the work tree, so it may use only what was released.
//
//	program algorithms          list collective=algorithm for all that there are
//	program calls [FORCED...]   make every kind of call, and each collective=algorithm; print digests of the results
//	program train STEPS         take elastic steps until STEPS are committed; print a digest of the state after each
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/colls"
)

func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "program:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	switch {
	case len(args) == 1 && args[0] == "algorithms":
		for _, a := range colls.Algorithms() {
			fmt.Printf("%v=%s\n", a.Kind, a.Name)
		}
		return nil
	case len(args) >= 1 && args[0] == "calls":
		world, err := client.Join(ctx, client.Config{})
		if err != nil {
			return err
		}
		return errors.Join(calls(ctx, world, args[1:]), world.Close())
	case len(args) == 2 && args[0] == "train":
		steps, err := strconv.ParseInt(args[1], 10, 64)
		if err != nil {
			return err
		}
		return train(ctx, steps)
	}
	return errors.New("usage: program algorithms | calls [COLLECTIVE=ALGORITHM...] | train STEPS")
}
