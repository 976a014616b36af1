package access_test

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"
)

// The second pattern is a call of a settings.Reader, which adds the prefix.
var variable = regexp.MustCompile(`"RANKMESH_([A-Z_]*[A-Z])"|(?:\.Text|settings\.Fill|(?:r|env)\.Get)\((?:[^"()]*, )?"([A-Z_]+)"`)

func TestEveryVariableIsDocumented(t *testing.T) {
	root := os.DirFS("../..")
	page, err := fs.ReadFile(root, "docs/configuration.md")
	must(t, err)
	found := 0
	for _, dir := range []string{"client", "server", "internal/settings"} {
		must(t, fs.WalkDir(root, dir, func(path string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
				return err
			}
			source, err := fs.ReadFile(root, path)
			for _, m := range variable.FindAllStringSubmatch(string(source), -1) {
				found++
				if name := "`RANKMESH_" + m[1] + m[2] + "`"; !strings.Contains(string(page), name) {
					t.Errorf("%s reads %s, which docs/configuration.md lacks", path, name)
				}
			}
			return err
		}))
	}
	if found < 20 {
		t.Errorf("found only %d variables: the pattern is out of date", found)
	}
}
