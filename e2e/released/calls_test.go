//go:build linux && released

package released

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/rankmesh/rankmesh/internal/testing/certtest"
	"github.com/rankmesh/rankmesh/internal/testing/testbed"
)

// rules is the example in the release's manual, with choices that are not the defaults.
const rules = `version 1
# collective  ranks  bytes    algorithm
allreduce     2-8    0-64KiB  ring
allreduce     2-8    64KiB-   rdb
alltoallv     -16    *        pairwise
`

func TestAMixedJobGetsTheResultsOfAReleasedOne(t *testing.T) {
	files := certtest.New(t).Issue()
	tls := []string{"RANKMESH_TLS_CERT=" + files.Cert, "RANKMESH_TLS_KEY=" + files.Key, "RANKMESH_TLS_CA=" + files.CA}
	o, n := pod{program: old}, pod{program: today}
	for name, c := range map[string]struct {
		pods           []pod
		env            []string
		nodes          int
		everyAlgorithm bool
	}{
		"two ranks":        {pods: []pod{o, n}},
		"TLS":              {pods: []pod{n, o, n}, env: tls},
		"a rules file":     {pods: []pod{n, o}, env: []string{"RANKMESH_RULES=" + certtest.File(t, rules)}},
		"two nodes":        {pods: []pod{n, n, n, o}, nodes: 2},
		"every algorithm":  {pods: []pod{o, n, n}, everyAlgorithm: true},
		"sidecars":         {pods: []pod{{old, today}, {today, old}, {today, today}}},
		"released drivers": {pods: []pod{{old, today}, {old, old}}, env: tls},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t)
			args := []string{"calls"}
			if c.everyAlgorithm {
				args = append(args, b.complete(testbed.Job{Name: "list"}, []pod{o}, program, "algorithms")[0].Lines()...)
			}
			run := func(name string, pods []pod) (members []member) {
				for i, p := range pods {
					job := testbed.Job{Name: name, Size: len(pods), Env: c.env}
					if c.nodes > 0 {
						job.Env = append(slices.Clone(c.env), fmt.Sprint("RANKMESH_NODE=node-", i%c.nodes))
					}
					members = append(members, b.start(job, i, p, program, args...))
				}
				for _, m := range members {
					b.must(m.Succeed(b.ctx))
				}
				return members
			}
			released, mixed := run("released", slices.Repeat([]pod{o}, len(c.pods))), run("mixed", c.pods)
			for i := range mixed {
				got, want := lines(mixed[i].Process, "result:"), lines(released[i].Process, "result:")
				if len(want) == 0 || len(got) != len(want) {
					t.Fatal(mixed[i].Errorf("printed %d results, and the release %d", len(got), len(want)))
				}
				for j := range got {
					if got[j] != want[j] {
						t.Errorf("rank %d printed %q, and the release %q", i, got[j], want[j])
					}
				}
			}
		})
	}
}

func TestTheReleasedExamplesCompileAgainstTheWorkTree(t *testing.T) {
	b := bed{T: t, ctx: t.Context()}
	t.Parallel()
	source := t.TempDir()
	b.must(today.ExtractRelease(b.ctx, source))
	// An overlay shows their files to the compiler as new folders of this module.
	overlay, argv := map[string]string{}, []string{"go", "build", "-overlay", filepath.Join(source, "overlay.json")}
	for _, name := range []string{"ml-allreduce", "halo", "sort"} {
		files, err := filepath.Glob(filepath.Join(source, "examples", name, "*"))
		b.must(err)
		folder := "./e2e/released/" + name
		for _, file := range files {
			overlay[filepath.Join(today.Root, folder, filepath.Base(file))] = file
		}
		argv = append(argv, folder)
	}
	text, err := json.Marshal(map[string]map[string]string{"Replace": overlay})
	b.must(err)
	b.must(os.WriteFile(argv[3], text, 0o644))
	b.must(testbed.RunIn(b.ctx, today.Root, argv...))
}
