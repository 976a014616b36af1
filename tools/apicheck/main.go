// Apicheck guards the exported API of the module in the working directory.
//
//	apicheck [-exports | -baseline] DIR
//
// It fails if a fact in DIR/baseline/go.txt, which describes the last release,
// no longer holds, or if the module's exports differ from DIR/exports.txt. The
// flags write those files instead.
//
// golang.org/x/exp/apidiff compares one package at a time, so it takes a type
// that has moved behind an alias for a break, and does not look inside it.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	exportsFile  = "exports.txt"
	baselineFile = "baseline/go.txt"
)

func main() {
	exports := flag.Bool("exports", false, "write the list of exports")
	baseline := flag.Bool("baseline", false, "write the baseline")
	flag.Parse()
	if err := run(flag.Arg(0), *exports, *baseline); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(dir string, writeExports, writeBaseline bool) error {
	if dir == "" {
		return errors.New("usage: apicheck [-exports | -baseline] DIR")
	}
	api, err := load()
	switch {
	case err != nil:
		return err
	case writeExports:
		return writeLines(filepath.Join(dir, exportsFile), api.exports())
	case writeBaseline:
		return writeLines(filepath.Join(dir, baselineFile), api.lines())
	}
	baseline, baselineErr := readLines(filepath.Join(dir, baselineFile))
	reviewed, reviewedErr := readLines(filepath.Join(dir, exportsFile))
	if err := errors.Join(baselineErr, reviewedErr); err != nil {
		return err
	}
	fmt.Printf("checking %d facts about the release, and %d reviewed names\n", len(baseline), len(reviewed))
	return errors.Join(api.checkBaseline(baseline), api.checkExports(reviewed, filepath.Join(dir, exportsFile)))
}

// checkBaseline returns an error for each fact that no longer holds.
func (a *api) checkBaseline(baseline []string) error {
	var problems []error
	for _, line := range baseline {
		name, fact, _ := strings.Cut(line, ": ")
		switch now := a.facts[name]; {
		case now == nil:
			problems = append(problems, fmt.Errorf("%s: removed; it was %q", name, fact))
		case !slices.Contains(now, a.rename(fact)):
			problems = append(problems, fmt.Errorf("%s: was %q, and is now only %q", name, fact, now))
		}
	}
	return errors.Join(problems...)
}

func (a *api) checkExports(reviewed []string, file string) error {
	var problems []error
	exports := a.exports()
	for _, name := range exports {
		if !slices.Contains(reviewed, name) {
			problems = append(problems, fmt.Errorf("%s: exported but not in %s; unexport it, or run `make exports` if users need it", name, file))
		}
	}
	for _, name := range reviewed {
		if !slices.Contains(exports, name) {
			problems = append(problems, fmt.Errorf("%s: in %s but not exported", name, file))
		}
	}
	if problems == nil && !slices.Equal(reviewed, exports) {
		return fmt.Errorf("%s is out of order or repeats a name; run `make exports`", file)
	}
	return errors.Join(problems...)
}

func readLines(file string) ([]string, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	lines := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	if len(lines) == 0 {
		return nil, fmt.Errorf("%s is empty", file)
	}
	return lines, nil
}

func writeLines(file string, lines []string) error {
	if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
		return err
	}
	return os.WriteFile(file, []byte(strings.Join(lines, "\n")+"\n"), 0o644)
}
