// Command ddp is one rank of the training benchmark, which the script run starts
// on each host. It averages gradients shaped like ResNet-50's. The backward pass
// is a timed stand-in: it writes the gradients and sleeps, as a program does
// that waits for an accelerator.
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/elastic"
)

var (
	rounds   = flag.Int("rounds", 5, "how often each kind of step is timed")
	short    = flag.Duration("short", 600*time.Millisecond, "length of the short backward pass")
	long     = flag.Duration("long", 1600*time.Millisecond, "length of the long backward pass")
	only     = flag.String("only", "", "time one reduction alone: float32, bfloat16 or reproducible")
	bucket   = flag.Int("bucket", 0, "elements in a bucket, if not the default")
	glooUsec = flag.Float64("gloo-usec", 0, "Gloo's time for an allreduce of the same gradients, to compare with")
	size     = flag.Bool("bytes", false, "print the size of the gradients and exit")
)

func main() {
	flag.Parse()
	if *size {
		fmt.Println(4 * elements(resnet50()))
	} else if *rounds < 1 || *short <= 0 || *long <= 0 || len(modes()) == 0 {
		fmt.Fprintln(os.Stderr, "ddp: --rounds, --short and --long must be positive, and --only float32, bfloat16 or reproducible")
		os.Exit(2)
	} else if err := run(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "ddp:", err)
		os.Exit(1)
	}
}

func modes() []string {
	return slices.DeleteFunc([]string{plain, bfloat16, reproducible}, func(mode string) bool { return *only != "" && mode != *only })
}

// noState is enough, because a commit's cost does not depend on the state.
type noState struct{}

func (noState) Save(io.Writer) error { return nil }
func (noState) Load(io.Reader) error { return nil }

func run(ctx context.Context) error {
	b, err := newBench()
	if err != nil {
		return err
	}
	if b.comm, err = client.Join(ctx, client.Config{}); err != nil {
		return err
	}
	if b.group, err = elastic.New(ctx, b.comm, noState{}); err != nil {
		return err
	}
	defer b.group.Close()

	trials := []trial{
		{pass: *short}, {pass: *long},
		{mode: plain}, {mode: plain, commit: true}, {mode: plain, pass: *short}, {mode: plain, pass: *long},
		{mode: bfloat16}, {mode: bfloat16, commit: true}, {mode: bfloat16, pass: *short},
		{mode: reproducible},
	}
	if *only != "" {
		trials = []trial{{mode: *only}, {mode: *only, commit: true}}
	}
	for _, mode := range modes() {
		if _, err := b.time(ctx, trial{mode: mode}); err != nil { // opens the links and touches the memory
			return err
		}
	}
	times := map[trial][]float64{}
	for range *rounds {
		for _, t := range trials {
			seconds, err := b.time(ctx, t)
			if err != nil {
				return err
			}
			times[t] = append(times[t], seconds)
		}
	}
	if b.comm.Rank() == 0 {
		fmt.Printf("%d ranks, %d tensors, %d floats; the backward pass is a timed stand-in\n", b.comm.Size(), len(b.tensors), elements(b.tensors))
		report(trials, times)
	}
	return b.group.Finish(ctx)
}

func report(trials []trial, times map[trial][]float64) {
	median := func(t trial) float64 { return slices.Sorted(slices.Values(times[t]))[len(times[t])/2] }
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer w.Flush()
	fmt.Fprintln(w, "reduction\tbackward\tcommit\tmedian ms\trange\t")
	if *glooUsec > 0 {
		fmt.Fprintf(w, "Gloo float32\t0s\tfalse\t%.0f\t\t\n", *glooUsec/1e3)
	}
	for _, t := range trials {
		var remark string
		switch alone := (trial{mode: t.mode}); {
		case t.mode == none:
		case t.commit:
			remark = fmt.Sprintf("the commit costs %+.1f%%", 100*(median(t)/median(alone)-1))
		case t.pass > 0:
			compute, communicate := median(trial{pass: t.pass}), median(alone)
			remark = fmt.Sprintf("overlap hides %.0f%% of the shorter", 100*(compute+communicate-median(t))/min(compute, communicate))
		case *glooUsec > 0:
			remark = fmt.Sprintf("%.2f times Gloo's speed", *glooUsec/1e6/median(t))
		}
		fmt.Fprintf(w, "%s\t%v\t%v\t%.0f\t%.0f-%.0f\t%s\n", cmp.Or(t.mode, "none"), t.pass, t.commit,
			1e3*median(t), 1e3*slices.Min(times[t]), 1e3*slices.Max(times[t]), remark)
	}
}
