// Apicheck guards the exported API of the module in the working directory with
// apidiff.
//
//	apicheck [-w] DIR
//
// DIR holds a baseline per public package, which -w writes. A baseline is the
// compiler's export data without source positions, so unlike that of the
// apidiff command it is small and depends on nothing but the declarations.
package main

import (
	"bytes"
	"compress/gzip"
	"errors"
	"flag"
	"fmt"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/gcexportdata"
	"golang.org/x/tools/go/packages"
)

const (
	module = "github.com/rankmesh/rankmesh/"
	suffix = ".api"
)

func main() {
	write := flag.Bool("w", false, "write the baselines instead of checking against them")
	flag.Parse()
	if err := run(flag.Arg(0), *write); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(dir string, write bool) error {
	if dir == "" {
		return errors.New("usage: apicheck [-w] DIR")
	}
	current, err := load()
	if err != nil {
		return err
	}
	files, _ := filepath.Glob(filepath.Join(dir, "*"+suffix))
	if write {
		var errs []error
		for _, file := range files {
			errs = append(errs, os.Remove(file))
		}
		for name, data := range current {
			errs = append(errs, os.WriteFile(filepath.Join(dir, name), data, 0o644))
		}
		return errors.Join(errs...)
	}
	if len(files) == 0 {
		return fmt.Errorf("%s has no baselines; write them with `make baselines`", dir)
	}
	var problems []error
	for _, file := range files {
		baseline, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		problems = append(problems, check(filepath.Base(file), baseline, current[filepath.Base(file)]))
	}
	fmt.Printf("compared %d packages with their baselines\n", len(files))
	return errors.Join(problems...)
}

// load returns what each public package's baseline would be, by file name.
func load() (map[string][]byte, error) {
	all, err := packages.Load(&packages.Config{Mode: packages.NeedName | packages.NeedTypes}, "./...")
	if err != nil {
		return nil, err
	}
	if packages.PrintErrors(all) > 0 {
		return nil, errors.New("the module does not compile")
	}
	files := map[string][]byte{}
	for _, p := range all {
		if p.Name == "main" || isInternal(p.PkgPath) || !slices.ContainsFunc(p.Types.Scope().Names(), token.IsExported) {
			continue
		}
		data, err := encode(p.Types)
		if err != nil {
			return nil, err
		}
		files[strings.ReplaceAll(strings.TrimPrefix(p.PkgPath, module), "/", ".")+suffix] = data
	}
	return files, nil
}

func isInternal(path string) bool { return slices.Contains(strings.Split(path, "/"), "internal") }

func encode(pkg *types.Package) ([]byte, error) {
	var data bytes.Buffer
	z := gzip.NewWriter(&data)
	err := errors.Join(gcexportdata.Write(z, token.NewFileSet(), pkg), z.Close())
	return data.Bytes(), err
}

func decode(path string, data []byte) (*types.Package, error) {
	z, err := gzip.NewReader(bytes.NewReader(data))
	if err != nil {
		return nil, err
	}
	return gcexportdata.Read(z, token.NewFileSet(), map[string]*types.Package{}, path)
}

// check returns an error for each incompatible change.
func check(file string, baseline, current []byte) error {
	name := strings.ReplaceAll(strings.TrimSuffix(file, suffix), ".", "/")
	if current == nil {
		return fmt.Errorf("%s: removed", name)
	}
	before, beforeErr := decode(module+name, baseline)
	after, afterErr := decode(module+name, current)
	if err := errors.Join(beforeErr, afterErr); err != nil {
		return fmt.Errorf("%s: %w", file, err)
	}
	var problems []error
	report := func(before, after *types.Package, about string) {
		relevant := regexp.MustCompile(about)
		for _, change := range apidiff.Changes(before, after).Changes {
			if !change.Compatible && relevant.MatchString(change.Message) {
				problems = append(problems, fmt.Errorf("%s: %s", name, change.Message))
			}
		}
	}
	report(before, after, "")
	// apidiff does not look through an alias into another package, and an
	// internal one has no baseline of its own.
	for _, exported := range before.Scope().Names() {
		was, is := internalTarget(before, exported), internalTarget(after, exported)
		if was != nil && is != nil {
			report(was.Pkg(), is.Pkg(), `^(\(\*)?`+was.Name()+`\b`)
		}
	}
	return errors.Join(problems...)
}

// internalTarget returns the type of an internal package that name is an alias of, or nil.
func internalTarget(pkg *types.Package, name string) *types.TypeName {
	alias, ok := pkg.Scope().Lookup(name).(*types.TypeName)
	if !ok || !alias.Exported() {
		return nil
	}
	named, ok := types.Unalias(alias.Type()).(*types.Named)
	if !ok || named.Obj().Pkg() == nil || !isInternal(named.Obj().Pkg().Path()) {
		return nil
	}
	return named.Obj()
}
