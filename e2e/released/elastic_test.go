//go:build linux && released

package released

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

const forever = "1000000000"

// A history is the digest of the state after each step that any process applied.
type history map[int]string

// add checks that a process applied steps in order, each once and with the
// result that others had. It returns the first and the last.
func (h history) add(b bed, m member) (first, last int) {
	b.Helper()
	for _, line := range lines(m.Process, "applied:") {
		var (
			step, ranks int
			digest      string
		)
		_, err := fmt.Sscanf(line, "applied: step %d on %d ranks gave %s", &step, &ranks, &digest)
		b.must(err)
		if first == 0 {
			first = step
		} else if step != last+1 {
			b.Fatal(m.Errorf("applied step %d after step %d", step, last))
		}
		if other, ok := h[step]; ok && other != digest {
			b.Fatal(m.Errorf("had %s after step %d, and another process had %s", digest, step, other))
		}
		h[step], last = digest, step
	}
	return first, last
}

func TestARollingUpgradeAndItsRollbackLoseNoStep(t *testing.T) {
	for name, stages := range map[string][]pod{
		"in process":   {{program: old}, {program: today}, {program: old}},
		"whole pods":   {{old, old}, {today, today}, {old, old}},
		"crossed pods": {{old, old}, {old, today}, {today, old}},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t)
			job := testbed.Job{Name: "rolling", Size: 3, Min: 2}
			members := make([]member, job.Size)
			for i := range members {
				members[i] = b.start(job, i, stages[0], program, "train", forever)
			}
			await := func(m member) {
				_, err := m.Await(b.ctx, `^applied: step \d+ on 3 ranks`)
				b.must(err)
			}
			for _, m := range members {
				await(m)
			}
			h := history{}
			// A newcomer must begin after every step that was applied before it started.
			notBefore := make([]int, job.Size)
			retire := func(i int) {
				if first, _ := h.add(b, members[i]); first <= notBefore[i] {
					b.Fatal(members[i].Errorf("began at step %d, though %d were committed", first, notBefore[i]))
				}
			}
			for stage, next := range stages[1:] {
				for i := range slices.Backward(members) { // a StatefulSet's order
					if stage == 1 && i == 1 { // a pod may also die while the job is mixed
						members[i].Kill()
						if members[i].sidecar != nil {
							members[i].sidecar.Kill()
						}
					} else {
						b.stop(members[i])
					}
					retire(i)
					notBefore[i] = len(h)
					members[i] = b.start(job, i, next, program, "train", forever)
					await(members[i])
					if stage == 0 && i == 1 {
						b.checkStatus(job)
					}
				}
			}
			for i, m := range members {
				m.Kill()
				retire(i)
			}
			for step := 1; step <= len(h); step++ {
				if h[step] == "" {
					t.Fatalf("nobody applied step %d", step)
				}
			}
		})
	}
}

// checkStatus asks each release's command about a healthy job.
func (b bed) checkStatus(job testbed.Job) {
	b.Helper()
	for _, build := range []*testbed.Programs{old, today} {
		status := func(args ...string) *testbed.Process {
			p, err := b.cluster.StartRank(job, job.Size, append([]string{build.Path(testbed.Rankmesh), "status", "--timeout", "1m"}, args...)...)
			b.must(err)
			b.must(p.Succeed(b.ctx))
			return p
		}
		var report struct {
			Ranks []struct{ Name, State string }
		}
		asJSON, asTable := status("--json"), status()
		b.must(json.Unmarshal([]byte(asJSON.Output()), &report))
		for i := range job.Size {
			name := testbed.RankName(i)
			if len(report.Ranks) != job.Size || report.Ranks[i].Name != name || report.Ranks[i].State != "running" {
				b.Fatalf("%s status --json does not show %s running: %+v", build.Path(testbed.Rankmesh), name, report)
			}
			if !strings.Contains(asTable.Output(), name) {
				b.Fatal(asTable.Errorf("does not show %s", name))
			}
		}
	}
}

// The state in these checkpoints begins with a sampler's save.
func TestEachReleaseResumesFromTheOthersCheckpoints(t *testing.T) {
	b := newBed(t)
	o, n := pod{program: old}, pod{program: today}
	turns := [][]pod{{o, o}, {n, n}, {o}, {n, o}, {o, n}, {n}}
	const steps = 12 // a turn, which is more than a pass over the samples
	h := history{}
	h.add(b, b.complete(testbed.Job{Name: "undisturbed"}, []pod{o}, program, "train", strconv.Itoa(len(turns)*steps))[0])
	env := []string{"RANKMESH_CHECKPOINT_DIR=" + t.TempDir()}
	for turn, pods := range turns {
		job := testbed.Job{Name: fmt.Sprint("turn-", turn), Env: env}
		for _, m := range b.complete(job, pods, program, "train", strconv.Itoa((turn+1)*steps)) {
			if first, last := h.add(b, m); first != turn*steps+1 || last != (turn+1)*steps {
				t.Fatal(m.Errorf("applied steps %d to %d in turn %d", first, last, turn))
			}
		}
	}
}

func TestTheTrainingExampleOfEachRelease(t *testing.T) {
	b := newBed(t)
	o, n := pod{program: old}, pod{program: today}
	var models []string
	train := func(name, dir string, trains bool, pods ...pod) {
		job := testbed.Job{Name: name, Env: []string{"RANKMESH_CHECKPOINT_DIR=" + dir}}
		for _, m := range b.complete(job, pods, example, "--reproducible", "--steps", "20") {
			model := lines(m.Process, "accuracy=")
			if trained := len(lines(m.Process, "step=")) > 0; trained != trains || len(model) != 1 {
				t.Fatal(m.Errorf("of the job %q trained: %v, want %v", name, trained, trains))
			}
			models = append(models, model[0])
		}
	}
	first, second := t.TempDir(), t.TempDir()
	train("released", first, true, o)
	train("upgraded", first, false, n)
	train("mixed", second, true, n, o)
	train("rolled-back", second, false, o)
	if len(slices.Compact(models)) != 1 {
		t.Errorf("the models differ: %q", models)
	}
}
