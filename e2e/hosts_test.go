//go:build linux && system

package e2e

import (
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

func TestAHostNameThatResolvesToLoopback(t *testing.T) {
	b := newBed(t)
	c, hosts := b.cluster(2), filepath.Join(t.TempDir(), "hosts")
	b.must(os.WriteFile(hosts, []byte("127.0.0.1 localhost\n127.0.1.1 worker\n"), 0o644))
	start := func(job testbed.Job, i int) *testbed.Process {
		p, err := c.StartRank(job, i, "unshare", "--uts", "--mount", "sh", "-ec",
			`hostname worker; mount --bind "$0" /etc/hosts; exec "$1" join`, hosts, programs.Path(testbed.TestRank))
		b.must(err)
		return p
	}
	job := testbed.Job{Name: "defaults", Size: 2}
	b.undisturbed(start(job, 0), start(job, 1))

	job = testbed.Job{Name: "named", Size: 2, Env: []string{"RANKMESH_ADVERTISE=worker"}}
	b.mentions(b.expect(testbed.Failed, start(job, 0))[0].Error, "RANKMESH_ADVERTISE", "loopback")
}

func TestABridgeAsTheFirstInterface(t *testing.T) {
	b := newBed(t)
	c := b.cluster(2)
	for host := range 2 {
		b.must(c.Hosts.Run(b.ctx, host, "sh", "-ec", `
			ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0
			ip link add uplink up type bridge; ip addr flush dev eth0; ip link set eth0 master uplink
			ip addr add "$0"/24 dev uplink`, c.Hosts.Address(host)))
	}
	b.undisturbed(b.form(c, testbed.Job{Name: "bridged", Size: 2})...)
}

func TestACutLink(t *testing.T) {
	b := newBed(t)
	c := b.cluster(4)
	ranks := b.form(c, testbed.Job{Name: "cut", Size: 4, Min: 3, Env: []string{quickFailure}})
	b.ask("loop 1M", testbed.Reduced, ranks...)
	b.survive(ranks, 2, func() error { return c.Hosts.Cut(b.ctx, 2) })
}

// Both ranks still reach etcd and everyone else, so neither looks dead.
func TestACutBetweenJustTwoRanksEvictsOne(t *testing.T) {
	for name, pair := range map[string][2]int{"neighbours": {1, 2}, "not neighbours": {1, 3}} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t)
			c := b.cluster(4)
			ranks := b.form(c, testbed.Job{Name: "pair", Size: 4, Min: 3, Env: []string{quickFailure, "RANKMESH_ALGORITHMS=allreduce=recursive_doubling"}})
			b.ask("loop 64K", testbed.Reduced, ranks...)
			b.must(c.Hosts.Separate(b.ctx, pair[0], pair[1]))
			b.await(ranks[0], `"reduced".*"Size":3`)
			evicted := 0
			for _, i := range pair {
				if b.await(ranks[i], `"reduced".*"Size":3|("Class":"evicted")`)[1] != "" {
					evicted++
				}
			}
			if evicted != 1 {
				t.Errorf("%d of the pair were evicted, want 1", evicted)
			}
		})
	}
}

func TestCollectivesGoOnWithoutEtcd(t *testing.T) { withoutEtcd(newBed(t), 8*time.Second) }

func withoutEtcd(b bed, outage time.Duration) {
	c := b.cluster(4)
	ranks := b.form(c, testbed.Job{Name: "outage", Size: 4, Min: 3, Env: []string{quickFailure}})
	c.Etcd.Kill()
	for start := time.Now(); time.Since(start) < outage; time.Sleep(200 * time.Millisecond) {
		b.undisturbed(ranks...)
	}
	b.must(c.StartEtcd(b.ctx))
	b.ask("loop 64K", testbed.Reduced, ranks...)
	b.survive(ranks, 0, send(ranks[0], syscall.SIGKILL))
}

func TestARankThatComputesIsNotEvicted(t *testing.T) { computing(newBed(t), 8*time.Second) }

func computing(b bed, d time.Duration) {
	ranks := b.form(b.cluster(0), testbed.Job{Name: "slow", Size: 4, Min: 3, Env: []string{quickFailure, "GOMAXPROCS=1"}})
	ranks[2].Tell("compute " + d.String())
	b.undisturbed(ranks...)
}

// As under a tight CPU quota, the rank runs for a twentieth of each second, and
// has work of its own for all of that.
func TestARankThatIsStarvedIsNotEvicted(t *testing.T) {
	b := newBed(t)
	ranks := b.form(b.cluster(0), testbed.Job{Name: "starved", Size: 4, Min: 3, Env: []string{"GOMAXPROCS=1"}})
	b.start(nil, "sh", "-c", `for i in $(seq 12); do kill -STOP $0; sleep 0.95; kill -CONT $0; sleep 0.05; done`, strconv.Itoa(ranks[2].PID()))
	ranks[2].Tell("compute 12s")
	b.undisturbed(ranks...)
}
