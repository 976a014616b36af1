package main

import (
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func executeLine(t *testing.T, args ...string) (status int, stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	status = execute(t.Context(), args, &out, &errs)
	return status, out.String(), errs.String()
}

func TestEveryCommandHasAnExample(t *testing.T) {
	root := newRootCommand()
	addBuiltins(root)
	eachCommand(root, func(c *cobra.Command) {
		if !c.Hidden && (c.Short == "" || !strings.Contains(c.Example, c.CommandPath())) {
			t.Errorf("%q needs a summary and an example that runs it; its example is %q", c.CommandPath(), c.Example)
		}
	})
}

func TestCompletion(t *testing.T) {
	for _, shell := range []string{"bash", "zsh", "fish", "powershell"} {
		if status, script, _ := executeLine(t, "completion", shell); status != 0 || !strings.Contains(script, "__complete") {
			t.Errorf("completion %s: status %d, script %.80q", shell, status, script)
		}
	}
	if _, out, _ := executeLine(t, "__complete", "ver"); !strings.HasPrefix(out, "version\t") {
		t.Errorf(`"ver" completes to %q`, out)
	}
}

func TestVersion(t *testing.T) {
	for _, arg := range []string{"version", "--version"} {
		if status, out, _ := executeLine(t, arg); status != 0 || !strings.HasPrefix(out, "rankmesh "+version()+"\n") {
			t.Errorf("%s: status %d, output %q", arg, status, out)
		}
	}
}

func TestMisuseExitsWithTwo(t *testing.T) {
	for line, want := range map[string]string{
		"verson":         "Did you mean this?",
		"version --loud": "unknown flag: --loud",
	} {
		status, _, stderr := executeLine(t, strings.Fields(line)...)
		if status != 2 || !strings.Contains(stderr, want) || !strings.Contains(stderr, "--help") {
			t.Errorf("%s: status %d, message %q; want 2 and %q", line, status, stderr, want)
		}
	}
}
