package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const (
	released = `package p
type E struct{ Rank int }
func (E) M() {}
type Twin struct{ Rank int }
type Same = E
type I interface{ M() }
const C = 1
func F(a int, b ...Twin) {}
func G[T any](T) {}
`
	// Today E has moved behind an alias, and Twin has become the same type.
	public = `package p
import "` + module + `internal/q"
type E = q.E
type Twin = q.E
type Same = E
type I interface{ M() }
const C = 1
func F(x int, y ...Twin) {}
func G[U any](U) {}
`
	hidden = `package q
type E struct{ Rank int }
func (E) M() {}
type Inner struct{ Rank int }
func Unused() {}
`
)

func write(t *testing.T, public, hidden string) {
	t.Helper()
	for file, text := range map[string]string{
		"go.mod": "module " + strings.TrimSuffix(module, "/") + "\ngo 1.26", "p/p.go": public, "internal/q/q.go": hidden,
	} {
		must(t, writeLines(filepath.FromSlash(file), []string{text}))
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestOnlyBreaksAndUnreviewedExportsAreRefused(t *testing.T) {
	t.Chdir(t.TempDir())
	write(t, released, "package q")
	must(t, run(".", false, true))
	write(t, public, hidden)
	must(t, run(".", true, false))
	for _, c := range []struct{ from, to, want string }{
		{"func Unused() {}", "", ""},
		{"E struct{ Rank int }", "E struct{ Rank, more int }", ""},
		{"x int", "x string", "p.F: was"},
		{"...Twin", "[]Twin", "p.F: was"},
		{"U any", "U comparable", "p.G: was"},
		{"C = 1", "C = 2", "p.C: was"},
		{"E struct{ Rank int }", "E struct{ rank int }", "p.E.Rank: removed"},
		{"E struct{ Rank int }", "E struct{ Inner }", `p.E.Rank: was "field int"`},
		{"E struct{ Rank int }", "E struct{ Rank int; more []int }", `p.E: was "comparable"`},
		{"func (E) M", "func (*E) M", `p.E.M: was "method of values`},
		{"Same = E", "Same E", `p.Same: was "type p.E"`},
		{"interface{ M() }", "interface{ M(); n() }", `p.I: was "exactly`},
		{"func F", "func New() {}\nfunc F", "p.New: exported but not in"},
		{"func Unused()", "func (E) Leaked()", "p.E.Leaked: exported but not in"},
	} {
		write(t, strings.Replace(public, c.from, c.to, 1), strings.Replace(hidden, c.from, c.to, 1))
		err := run(".", false, false)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q to %q: got %v, want %q", c.from, c.to, err, c.want)
		}
	}

	write(t, public, hidden)
	reviewed, err := readLines(exportsFile)
	must(t, err)
	for extra, want := range map[string]string{"p.Gone": "but not exported", "p.C": "out of order"} {
		must(t, os.WriteFile(exportsFile, []byte(strings.Join(reviewed, "\n")+"\n"+extra), 0o644))
		if err := run(".", false, false); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("with %s at the list's end: got %v, want %q", extra, err, want)
		}
	}
}
