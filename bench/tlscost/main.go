//go:build linux

// Tlscost runs `rankmesh bench` with and without mutual TLS, in turns on the
// same throwaway hosts, and prints a table of the medians.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rankmesh/rankmesh/internal/measure/timing"
	"github.com/rankmesh/rankmesh/internal/settings"
	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

const plaintext, mutual = 0, 1

type trial struct {
	hosts, repeats int
	op, rate       string
	sizes          []string // as typed
	bytes          []string
}

func main() {
	var t trial
	cmd := &cobra.Command{
		Use:     "tlscost",
		Short:   "Time a collective with and without TLS on throwaway hosts (needs root and openssl)",
		Example: "  go run ./bench/tlscost --bytes 256,16M",
		Args:    cobra.NoArgs,
	}
	f := cmd.Flags()
	f.IntVar(&t.hosts, "hosts", 2, "hosts, with one rank each")
	f.IntVar(&t.repeats, "repeats", 5, "runs of each kind")
	f.StringVar(&t.op, "op", "allreduce", "the collective")
	f.StringVar(&t.rate, "rate", "none", "what each host may send, such as 1gbit")
	f.StringSliceVar(&t.sizes, "bytes", []string{"256", "64K", "1M", "16M"}, "sizes")
	testbed.Main(cmd, t.run)
}

func (t *trial) run(ctx context.Context) error {
	if t.hosts < 2 || t.repeats < 1 {
		return errors.New("want at least 2 --hosts and 1 of --repeats")
	}
	for _, size := range t.sizes {
		n, err := settings.Bytes(size)
		if err != nil {
			return fmt.Errorf("--bytes %q: %w", size, err)
		}
		t.bytes = append(t.bytes, strconv.Itoa(n))
	}
	dir, err := os.MkdirTemp("", "tlscost")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	var env [2][]string
	if env[mutual], err = selfSigned(ctx, dir); err != nil {
		return err
	}
	programs, err := testbed.Build(ctx, testbed.Rankmesh)
	if err != nil {
		return err
	}
	defer programs.Remove()
	cluster, err := testbed.NewCluster(ctx, programs, t.hosts, t.rate)
	if err != nil {
		return err
	}
	defer cluster.Close()

	usec := make([][2][]float64, len(t.sizes))
	for run := range 2 * t.repeats {
		kind := (run + run/2) % 2 // neither always goes first
		job := testbed.Job{Name: fmt.Sprint("tlscost-", run), Size: t.hosts, Env: env[kind]}
		times, err := t.measure(ctx, cluster, job, programs.Path(testbed.Rankmesh))
		if err != nil {
			return err
		}
		for i, time := range times {
			usec[i][kind] = append(usec[i][kind], time)
		}
	}
	fmt.Printf("| %s on %d hosts | plaintext, µs | TLS, µs | ratio |\n|---|--:|--:|--:|\n", t.op, t.hosts)
	for i, size := range t.sizes {
		without, with := timing.Median(usec[i][plaintext]), timing.Median(usec[i][mutual])
		fmt.Printf("| %s | %.0f | %.0f | %.2f |\n", size, without, with, with/without)
	}
	return nil
}

// selfSigned returns the variables for one certificate that is its own authority.
func selfSigned(ctx context.Context, dir string) ([]string, error) {
	cert, key := filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key")
	out, err := exec.CommandContext(ctx, "openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
		"-nodes", "-subj", "/CN=rankmesh", "-out", cert, "-keyout", key).CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("openssl: %w\n%s", err, out)
	}
	return []string{"RANKMESH_TLS_CERT=" + cert, "RANKMESH_TLS_KEY=" + key, "RANKMESH_TLS_CA=" + cert}, nil
}

// measure returns the microseconds per call for each size.
func (t *trial) measure(ctx context.Context, cluster *testbed.Cluster, job testbed.Job, rankmesh string) ([]float64, error) {
	var ranks []*testbed.Process
	for i := range t.hosts {
		p, err := cluster.StartRank(job, i, rankmesh, "bench", "--csv", "--op", t.op, "--bytes", strings.Join(t.bytes, ","))
		if err != nil {
			return nil, err
		}
		ranks = append(ranks, p)
	}
	times := make([]float64, len(t.bytes))
	for i, size := range t.bytes {
		line, err := ranks[0].Await(ctx, `^\w+,\d+,`+size+`,([0-9.]+)$`)
		if err == nil {
			times[i], err = strconv.ParseFloat(line[1], 64)
		}
		if err != nil {
			return nil, err
		}
	}
	for _, p := range ranks {
		if err := p.Succeed(ctx); err != nil {
			return nil, err
		}
	}
	return times, nil
}
