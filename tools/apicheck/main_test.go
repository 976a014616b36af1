package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestOnlyBreakingChangesAreRefused(t *testing.T) {
	const (
		public = "package p\nimport \"" + module + "internal/q\"\ntype E = q.E\nfunc F(int) {}\n"
		hidden = "package q\ntype E struct{ Rank int }\nfunc G() {}\n"
	)
	t.Chdir(t.TempDir())
	write := func(public, hidden string) {
		t.Helper()
		for file, text := range map[string]string{
			"go.mod": "module " + strings.TrimSuffix(module, "/") + "\ngo 1.26\n", "p/p.go": public, "internal/q/q.go": hidden,
		} {
			if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
				t.Fatal(err)
			}
			if err := os.WriteFile(file, []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
		}
	}
	write(public, hidden)
	if err := run(".", true); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct{ from, to, want string }{
		{"func F", "func New() {}\nfunc F", ""},
		{"func G() {}", "", ""},
		{"F(int)", "F(string)", "p: F: changed"},
		{"Rank int", "Peer int", "p: E.Rank: removed"},
	} {
		write(strings.Replace(public, c.from, c.to, 1), strings.Replace(hidden, c.from, c.to, 1))
		err := run(".", false)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q to %q: got %v, want %q", c.from, c.to, err, c.want)
		}
	}
}
