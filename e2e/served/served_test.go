//go:build linux

// Package served tests `rankmesh serve` and its drivers as processes.
package served

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAJobOfServedRanks(t *testing.T) {
	programs, err := testbed.Build(t.Context(), testbed.Rankmesh)
	must(t, err)
	defer programs.Remove()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	cluster, err := testbed.NewCluster(ctx, programs, 0, "")
	must(t, err)
	defer cluster.Close()
	job := testbed.Job{Name: "served", Size: 3, Min: 2}
	start := func(i int, target string, args ...string) *testbed.Process {
		j := job
		j.Env = []string{"RANKMESH_TARGET=" + target}
		p, err := cluster.StartRank(j, i, append([]string{programs.Path(testbed.Rankmesh)}, args...)...)
		must(t, err)
		return p
	}
	var ranks []*testbed.Process
	var addresses []string
	serve := func() {
		p := start(len(ranks), "", "serve")
		line, err := p.Await(ctx, `msg=serving address=(\S+)`)
		must(t, err)
		ranks, addresses = append(ranks, p), append(addresses, line[1])
	}
	check := func(size int, args ...string) {
		t.Helper()
		p := start(9, "", append([]string{"check", "--ranks", fmt.Sprint(size)}, args...)...)
		must(t, p.Succeed(ctx))
		if want := fmt.Sprintf("is right on all %d ranks", size); !strings.Contains(p.Output(), want) {
			t.Fatal(p.Errorf("want %q", want))
		}
	}
	for range 3 {
		serve()
	}
	check(3)
	check(3, addresses...)

	// Drivers run until one is killed, which the others are told.
	var drivers []*testbed.Process
	for i, address := range addresses {
		drivers = append(drivers, start(i, address, "bench", "--csv", "--bytes", "256..64M"))
	}
	_, err = drivers[0].Await(ctx, `^allreduce,3,256,`)
	must(t, err)
	drivers[1].Kill()
	for _, p := range testbed.Without(drivers, 1) {
		if status, _ := p.Wait(ctx); status != 1 || !strings.Contains(p.Output(), "peer lost: rank 1 (rank-1): its driver") {
			t.Fatal(p.Errorf("exit status %d", status))
		}
	}
	check(3)

	serve()
	check(4)
	ranks[0].Kill()
	ranks[1].Signal(syscall.SIGTERM)
	must(t, ranks[1].Succeed(ctx))
	check(2)

	short := start(9, "", "check", "--ranks", "5", "--timeout", "1s")
	if status, _ := short.Wait(ctx); status != 1 || !strings.Contains(short.Output(), "gave up") {
		t.Fatal(short.Errorf("exit status %d with too few ranks", status))
	}
}
