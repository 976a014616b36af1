//go:build linux

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

func TestBenchPrintsCSVOnRankZero(t *testing.T) {
	b, profile := newBed(t), filepath.Join(t.TempDir(), "cpu")
	p := b.launch("-n 3", `exec $rankmesh bench --op allreduce --bytes '256, 64k' --csv --cpuprofile $profile`,
		"rankmesh="+programs.Path(testbed.Rankmesh), "profile="+profile)
	b.await(p, `^\[0\] allreduce,3,256,\d+\.\d\d$`)
	b.await(p, `^\[0\] allreduce,3,65536,\d+\.\d\d$`)
	b.ends(p, 0)
	for _, file := range []string{profile, profile + ".2"} {
		if info, err := os.Stat(file); err != nil || info.Size() == 0 {
			t.Errorf("no profile in %s: %v", file, err)
		}
	}
}

func TestBenchTunesRulesThatAJobLoads(t *testing.T) {
	b, rules := newBed(t), filepath.Join(t.TempDir(), "rules")
	env := []string{"rankmesh=" + programs.Path(testbed.Rankmesh), "rules=" + rules}
	b.ends(b.launch("-n 2", `exec $rankmesh bench --tune $rules --op allreduce --bytes 1K --algorithm ring --memory`, env...),
		0, "busbw", "extra MiB", "1 KiB", " ring ")
	b.ends(b.launch("-n 2", `exec $rank join 'allreduce 1K' close exit`, "RANKMESH_RULES="+rules), 0)
}
