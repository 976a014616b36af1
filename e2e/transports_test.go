//go:build linux

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

// regions returns the inodes of the shared memory that a process maps for its links.
func (b bed) regions(p *testbed.Process) (inodes []string) {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", p.PID()))
	b.must(err)
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "memfd:rankmesh ") {
			inodes = append(inodes, strings.Fields(line)[4])
		}
	}
	return inodes
}

func TestARankLostDuringTrafficInSharedMemoryLeavesNothingBehind(t *testing.T) {
	b := newBed(t)
	dir, err := os.MkdirTemp("", "") // short enough for a socket
	b.must(err)
	defer os.RemoveAll(dir)
	ranks := b.form(b.cluster(0), testbed.Job{Name: "shm", Size: 4, Min: 2, Env: []string{quickFailure, "RANKMESH_SHM_DIR=" + dir}})
	b.ask("loop 4M", testbed.Reduced, ranks...)
	for _, sig := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
		var old []string
		b.eventually("the victim shares memory with two peers", func() bool {
			old = b.regions(ranks[1])
			return len(old) >= 2
		})
		ranks = b.survive(ranks, 1, send(ranks[1], sig))
		for _, p := range ranks {
			b.eventually(p.Name+" has new memory in place of the victim's", func() bool {
				now := b.regions(p)
				return len(now) > 0 && !slices.ContainsFunc(now, func(inode string) bool { return slices.Contains(old, inode) })
			})
		}
	}
	b.eventually("the folder is empty", func() bool {
		files, err := os.ReadDir(dir)
		return err == nil && len(files) == 0
	})
}

func TestAProgramThatJoinsMayRegisterItsOwnCodecAsProto(t *testing.T) {
	b := newBed(t)
	c := b.cluster(0)
	for _, transports := range []string{"grpcstream", "lane"} {
		ranks, err := c.StartTestRanks(testbed.Job{Name: transports, Size: 3, Min: 2, Env: []string{"RANKMESH_TRANSPORTS=" + transports}}, "codec", "join")
		b.must(err)
		b.expect(testbed.Formed, ranks...)
		b.undisturbed(ranks...)
		ranks[2].Kill()
		b.ask("reform", testbed.Formed, ranks[:2]...)
		b.ask("close", testbed.Done, ranks[:2]...)
	}
}
