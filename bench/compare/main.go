//go:build linux

// Compare times rankmesh, Open MPI, MPICH, Gloo and bare TCP in turn on the
// same throwaway hosts, and writes raw.csv, tables.md and plot.svg.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rankmesh/rankmesh/internal/settings"
	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

var (
	allOps       = []string{"allreduce", "allgather", "alltoallv", "neighbor_alltoall"}
	allLibraries = []string{"rankmesh", "openmpi", "mpich", "gloo", "tcp"}
	titles       = map[string]string{"rankmesh": "rankmesh", "openmpi": "Open MPI", "mpich": "MPICH", "gloo": "Gloo", "tcp": "bare TCP"}
)

// isPeer reports whether library is one that a user could choose instead.
func isPeer(library string) bool { return library != "rankmesh" && library != "tcp" }

func main() {
	var (
		g                   grid
		setups, sizes, from []string
		out                 string
	)
	cmd := &cobra.Command{
		Use:   "compare",
		Short: "Time rankmesh beside other libraries on throwaway hosts (needs root)",
		Example: `  go run ./bench/compare
  go run ./bench/compare --hosts 2 --op allreduce --bytes 256,16M --libraries rankmesh,gloo
  go run ./bench/compare --from bench/out/raw.csv`,
		Args: cobra.NoArgs,
	}
	f := cmd.Flags()
	f.StringSliceVar(&setups, "hosts", []string{"2", "4", "4@1gbit"}, "numbers of hosts, each with an optional link speed")
	f.StringSliceVar(&g.ops, "op", allOps, "collectives")
	f.StringSliceVar(&sizes, "bytes", []string{"256", "64K", "1M", "16M", "64M"}, "sizes")
	f.StringSliceVar(&g.libraries, "libraries", allLibraries, "what to time")
	f.IntVar(&g.repeats, "repeats", 3, "runs of each cell; one if a shaped link makes a call take 50 ms or more")
	f.StringVar(&g.congestion, "congestion", "reno", "the hosts' TCP congestion control; empty keeps the machine's")
	f.StringVar(&out, "out", "bench/out", "the `directory` to write to")
	f.StringSliceVar(&from, "from", nil, "measure nothing, and report on these raw.csv `files` together")
	testbed.Main(cmd, func(ctx context.Context) error {
		if err := os.MkdirAll(out, 0o755); err != nil {
			return err
		}
		var failures error
		if len(from) == 0 {
			if err := g.parse(setups, sizes); err != nil {
				return err
			}
			from = []string{filepath.Join(out, "raw.csv")}
			if failures = g.measure(ctx, from[0]); failures != nil && !errors.Is(failures, errIncomplete) {
				return failures
			}
		}
		return errors.Join(failures, report(from, out))
	})
}

func (g *grid) parse(setups, sizes []string) error {
	for _, text := range setups {
		s, err := parseSetup(text)
		if err != nil {
			return fmt.Errorf("--hosts: %w", err)
		}
		g.setups = append(g.setups, s)
	}
	for _, text := range sizes {
		size, err := settings.Bytes(text)
		// The peers' programs index their first and last blocks, and count in C's int.
		if err != nil || size < 256 || size > 1<<30 {
			return fmt.Errorf("--bytes: %q is not a size from 256 B to 1 GiB", text)
		}
		g.sizes = append(g.sizes, size)
	}
	if g.repeats < 1 {
		return errors.New("--repeats must be at least 1")
	}
	return errors.Join(choose("--op", g.ops, allOps), choose("--libraries", g.libraries, allLibraries))
}

// choose tidies names in place and checks that they are known.
func choose(flag string, names, known []string) error {
	for i, name := range names {
		if names[i] = strings.ToLower(settings.Trim(name)); !slices.Contains(known, names[i]) {
			return fmt.Errorf("%s: %q is not one of %s", flag, name, strings.Join(known, ", "))
		}
	}
	return nil
}

func report(files []string, out string) error {
	var r results
	for _, file := range files {
		if err := r.load(file); err != nil {
			return err
		}
	}
	if len(r.cells) == 0 {
		return fmt.Errorf("%s holds no measurements", strings.Join(files, ", "))
	}
	tables := r.tables()
	fmt.Print(tables)
	return errors.Join(
		os.WriteFile(filepath.Join(out, "tables.md"), []byte(tables), 0o644),
		os.WriteFile(filepath.Join(out, "plot.svg"), []byte(r.plot()), 0o644))
}
