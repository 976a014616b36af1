//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

const (
	floor = "bench/floor"
	// Calls that the shaper stretches to this long take most of the grid's time
	// and hardly vary, so they are run once.
	wireBoundUsec = 50_000
	runTimeout    = 5 * time.Minute
)

var errIncomplete = errors.New("some runs failed, and their cells are missing")

// A grid is what to measure.
type grid struct {
	setups         []setup
	ops, libraries []string
	sizes          []int
	repeats        int
	congestion     string

	programs *testbed.Programs
	raw      io.Writer
	runs     int
	failed   bool
}

// measure writes each figure to the file as it comes, so that an interrupted
// run keeps what it had.
func (g *grid) measure(ctx context.Context, file string) (err error) {
	if g.programs, err = testbed.Build(ctx, testbed.Rankmesh, floor); err != nil {
		return err
	}
	defer g.programs.Remove()
	versions, err := g.install(ctx)
	if err != nil {
		return err
	}
	raw, err := os.Create(file)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, raw.Close()) }()
	g.raw = raw
	fmt.Fprintf(raw, "%s\n# %s; congestion control: %s; %s\n%s\n", formatLine, machine(), cmp.Or(g.congestion, "the machine's"), strings.Join(versions, ", "), heading)

	for _, s := range g.setups {
		if err := g.measureSetup(ctx, s); err != nil {
			return err
		}
	}
	if g.failed {
		return errIncomplete
	}
	return nil
}

// install readies the peers while there is still a route out, and returns versions.
func (g *grid) install(ctx context.Context) ([]string, error) {
	versions := []string{runtime.Version()}
	for _, library := range g.libraries {
		if !isPeer(library) {
			continue
		}
		argv := g.peerCommand(library, "install")
		cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
		cmd.Stderr = os.Stderr
		version, err := cmd.Output()
		if err != nil {
			return nil, fmt.Errorf("installing %s (--libraries can leave it out): %w", titles[library], err)
		}
		versions = append(versions, titles[library]+" "+strings.TrimSpace(string(version)))
	}
	return versions, nil
}

func machine() string {
	info, _ := os.ReadFile("/proc/cpuinfo")
	model := runtime.GOARCH
	if m := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(info); m != nil {
		model = string(m[1])
	}
	return fmt.Sprintf("%d cores of %s", runtime.NumCPU(), model)
}

func (g *grid) peerCommand(library string, args ...string) []string {
	if library != "gloo" {
		library += "-tcp"
	}
	return append([]string{filepath.Join(g.programs.Root, "bench", "peers", "run"), library}, args...)
}

func (g *grid) measureSetup(ctx context.Context, s setup) error {
	cluster, err := testbed.NewCluster(ctx, g.programs, s.hosts, s.rate())
	if err != nil {
		return err
	}
	defer cluster.Close()
	for host := 0; g.congestion != "" && host < s.hosts; host++ {
		if err := cluster.Hosts.Run(ctx, host, "sysctl", "-w", "net.ipv4.tcp_congestion_control="+g.congestion); err != nil {
			return err
		}
	}
	for repeat := range g.repeats {
		for _, op := range g.ops {
			var sizes []string
			for _, size := range g.sizes {
				if repeat == 0 || (cell{s, op, size}).wireUsec() < wireBoundUsec {
					sizes = append(sizes, strconv.Itoa(size))
				}
			}
			for turn := range g.libraries {
				library := g.libraries[(turn+repeat)%len(g.libraries)] // nobody always goes first
				if len(sizes) == 0 || !applies(library, s, op) {
					continue
				}
				start := time.Now()
				times, err := g.run(ctx, cluster, library, s, op, sizes)
				if ctx.Err() != nil {
					return ctx.Err()
				}
				progress := fmt.Sprintf("%s, run %d, %s, %s:", s.title(), repeat+1, op, titles[library])
				if err != nil {
					g.failed = true
					fmt.Fprintln(os.Stderr, progress, err)
					continue
				}
				fmt.Fprintf(os.Stderr, "%s %s µs (%.1f s)\n", progress, strings.Join(times, " "), time.Since(start).Seconds())
				for i, usec := range times {
					if _, err := fmt.Fprintf(g.raw, "%v,%s,%s,%s,%s\n", s, op, sizes[i], library, usec); err != nil {
						return err
					}
				}
			}
		}
	}
	return nil
}

func applies(library string, s setup, op string) bool {
	spins := library == "mpich" && s.hosts > runtime.NumCPU() // and would starve its own ranks
	lacks := library == "gloo" && op == "neighbor_alltoall"
	return !spins && !lacks
}

// run returns the library's microseconds for each size.
func (g *grid) run(ctx context.Context, c *testbed.Cluster, library string, s setup, op string, sizes []string) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, runTimeout)
	defer cancel()
	g.runs++
	launches := s.hosts
	if isPeer(library) {
		launches = 1
	}
	var processes []*testbed.Process
	for i := range launches {
		p, err := g.start(c, library, s, i, op, sizes)
		if err != nil {
			return nil, err
		}
		defer p.Kill()
		processes = append(processes, p)
	}
	var times []string
	for _, size := range sizes {
		line, err := processes[0].Await(ctx, fmt.Sprintf(`^%s,%d,%s,([0-9.]+)$`, op, s.hosts, size))
		if err != nil {
			return nil, err
		}
		times = append(times, line[1])
	}
	for _, p := range processes {
		if err := p.Succeed(ctx); err != nil {
			return nil, err
		}
	}
	return times, nil
}

func (g *grid) start(c *testbed.Cluster, library string, s setup, i int, op string, sizes []string) (*testbed.Process, error) {
	switch library {
	case "rankmesh":
		job := testbed.Job{Name: "compare-" + strconv.Itoa(g.runs), Size: s.hosts}
		return c.StartRank(job, i, g.programs.Path(testbed.Rankmesh), "bench", "--csv", "--op", op, "--bytes", strings.Join(sizes, ","))
	case "tcp":
		var addresses []string
		for host := range s.hosts {
			addresses = append(addresses, net.JoinHostPort(c.Hosts.Address(host), "7000"))
		}
		argv := []string{g.programs.Path(floor), strconv.Itoa(i), strings.Join(addresses, ","), op}
		return c.Start(testbed.RankName(i), i, []string{"GOMAXPROCS=1"}, slices.Concat(argv, sizes)...)
	}
	argv := slices.Concat(g.peerCommand(library, strconv.Itoa(s.hosts), op), sizes)
	return testbed.Start(library, nil, c.Hosts.Within(argv...)...)
}
