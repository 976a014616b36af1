//go:build linux

package served

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

// pods is a job whose ranks are each a sidecar and a driver on its Unix socket.
type pods struct {
	t        *testing.T
	ctx      context.Context
	programs *testbed.Programs
	cluster  *testbed.Cluster
	job      testbed.Job
}

func newPods(t *testing.T) *pods {
	programs, err := testbed.Build(t.Context(), testbed.Rankmesh, testbed.TestRank)
	must(t, err)
	t.Cleanup(func() { programs.Remove() })
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	t.Cleanup(cancel)
	cluster, err := testbed.NewCluster(ctx, programs, 0, "")
	must(t, err)
	t.Cleanup(cluster.Close)
	return &pods{t: t, ctx: ctx, programs: programs, cluster: cluster}
}

func (p *pods) with(variable string, i int) testbed.Job {
	job := p.job
	socket := filepath.Join(filepath.Dir(p.programs.Path(testbed.Rankmesh)), fmt.Sprint(job.Name, i))
	job.Env = []string{variable + "=" + socket, "RANKMESH_FAILURE_TIMEOUT=3s"}
	return job
}

func (p *pods) sidecar(i int) *testbed.Process {
	process, err := p.cluster.StartRank(p.with("RANKMESH_SOCKET", i), i, p.programs.Path(testbed.Rankmesh), "serve")
	must(p.t, err)
	return process
}

func (p *pods) driver(i int, script ...string) *testbed.Process {
	process, err := p.cluster.StartTestRank(p.with("RANKMESH_TARGET", i), i, script...)
	must(p.t, err)
	return process
}

func (p *pods) await(process *testbed.Process, pattern string) {
	p.t.Helper()
	_, err := process.Await(p.ctx, pattern)
	must(p.t, err)
}

func (p *pods) awaitUnmapped(process *testbed.Process) {
	p.t.Helper()
	for ; ; time.Sleep(10 * time.Millisecond) {
		maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", process.PID()))
		must(p.t, err)
		if !strings.Contains(string(maps), "memfd:rankmesh-driver") {
			return
		}
		must(p.t, p.ctx.Err())
	}
}

func TestEitherEndOfSharedMemoryDiesOrFreezes(t *testing.T) {
	shared := newPods(t)
	for i, c := range []struct {
		driver bool
		signal syscall.Signal
		bytes  int
		cause  string // as the other end of the memory gives it
	}{
		{true, syscall.SIGKILL, 8 << 20, "its driver was lost"},
		{true, syscall.SIGSTOP, 256, "its driver was silent for 3s"},
		{false, syscall.SIGKILL, 256, "own served rank has ended"},
		{false, syscall.SIGSTOP, 8 << 20, "own served rank has ended: it was silent for 3s"},
	} {
		p := *shared
		p.job = testbed.Job{Name: fmt.Sprint("shm", i), Size: 2, Min: 1}
		loop := fmt.Sprint("loop ", c.bytes)
		sidecars := []*testbed.Process{p.sidecar(0), p.sidecar(1)}
		drivers := []*testbed.Process{p.driver(0, "join", loop), p.driver(1, "join", loop)}
		p.await(sidecars[0], "transport=shm")
		_, err := testbed.Expect(p.ctx, testbed.Reduced, drivers...)
		must(t, err)

		victim, partner := sidecars[0], drivers[0]
		if c.driver {
			victim, partner = partner, victim
		}
		victim.Signal(c.signal)
		p.await(drivers[1], `peer lost: rank 0 \(rank-0\)`)
		p.await(partner, c.cause)
		if c.driver { // a driver that dials again offers new memory
			p.awaitUnmapped(partner)
		}
		for _, process := range append(drivers, sidecars...) {
			process.Kill()
		}
	}
}
