package elastic_test

import (
	"path/filepath"
	"testing"

	"github.com/rankmesh/rankmesh/client"
	"github.com/rankmesh/rankmesh/client/elastic"
)

// drifting returns a job in which rank 0's state goes wrong in a step.
func drifting(t *testing.T, size int, step int64, dir string) *job {
	j := newJob(t, size)
	j.setUp = func(r *rank) {
		r.options = append(r.options, elastic.VerifyEvery(4), elastic.CheckpointDir(dir), elastic.CheckpointEvery(4))
	}
	j.during = at(0, step, func(r *rank) { r.state.Ballast = []byte("drift") })
	j.run()
	return j
}

func TestDriftedRankIsNamedAndRepaired(t *testing.T) {
	for _, step := range []int64{2, 9} { // the second is left for Finish to find
		j := drifting(t, 3, step, t.TempDir())
		if l := j.finished(0, 1, 2); len(l.Ballast) > 0 || !j.logged(`rank \"rank-0\" has a state that hashes to`) {
			t.Errorf("the job ended with %q, and the log has %s", l.Ballast, &j.log)
		}
	}
}

func TestDriftWithoutAMajorityIsNotSaved(t *testing.T) {
	dir := t.TempDir()
	j := drifting(t, 2, 2, dir)
	j.failed(0, client.ErrMismatch, "after step 4", "majority")
	j.failed(1, client.ErrMismatch)
	if files, _ := filepath.Glob(filepath.Join(dir, "step-*")); len(files) > 0 {
		t.Errorf("they wrote %v", files)
	}
}
