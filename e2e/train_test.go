//go:build linux

package e2e

import (
	"regexp"
	"strconv"
	"syscall"
	"testing"

	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

// oneModel checks that so many ranks ended with the same model, and returns its accuracy.
func (b bed) oneModel(p *testbed.Process, ranks int) float64 {
	b.Helper()
	results := regexp.MustCompile(`accuracy=(\S+) model=([0-9a-f]{64})`).FindAllStringSubmatch(p.Output(), -1)
	if len(results) != ranks {
		b.Fatal(p.Errorf("printed %d results, not %d", len(results), ranks))
	}
	for _, r := range results {
		if r[0] != results[0][0] {
			b.Fatal(p.Errorf("did not end with one model"))
		}
	}
	accuracy, err := strconv.ParseFloat(results[0][1], 64)
	b.must(err)
	return accuracy
}

func TestTheReadmeCommand(t *testing.T) {
	b := newBed(t)
	p := b.start(nil, "sh", "-c", `cd "$0" && exec go run ./cmd/rankmesh run -n 4 -- go run ./examples/ml-allreduce`, programs.Root)
	b.ends(p, 0)
	if accuracy := b.oneModel(p, 4); accuracy < 0.95 {
		t.Errorf("the accuracy is %v", accuracy)
	}
}

func TestTrainingOutlivesARank(t *testing.T) {
	for name, c := range map[string]struct {
		flags   string
		signal  syscall.Signal
		results int
		message string
	}{
		"killed":   {"--min 3", syscall.SIGKILL, 3, "rank-1 was killed by SIGKILL; carrying on with 3 of 4 ranks"},
		"frozen":   {"--min 3", syscall.SIGSTOP, 3, "ranks=3"},
		"leaving":  {"--min 3", syscall.SIGTERM, 3, "ranks=3"},
		"replaced": {"--restart", syscall.SIGKILL, 4, "rank-1 was killed by SIGKILL; restarting it"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t)
			p := b.launch("-n 4 "+c.flags, "echo pid=$$; exec $train --steps 250 --delay 10ms", "train="+programs.Path(example), quickFailure)
			pids := b.pids(p, 4)
			b.await(p, `step=[1-9]`)
			b.must(syscall.Kill(pids[1], c.signal))
			b.ends(p, 0, c.message)
			b.oneModel(p, c.results)
		})
	}
}
