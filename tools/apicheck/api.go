package main

import (
	"errors"
	"fmt"
	"go/types"
	"maps"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/packages"
)

const module = "github.com/rankmesh/rankmesh/"

// An api is what programs may rely on about each exported name, as a list of
// facts. A compatible change only adds facts.
type api struct {
	facts map[string][]string
	// Facts call a type by one public name, wherever it is defined.
	typeNames map[*types.TypeName]string
	synonyms  map[string]string // from each public name of a type to that one
}

func load() (*api, error) {
	all, err := packages.Load(&packages.Config{Mode: packages.NeedName | packages.NeedTypes}, "./...")
	if err != nil {
		return nil, err
	}
	if packages.PrintErrors(all) > 0 {
		return nil, errors.New("the module does not compile")
	}
	objects := map[string]types.Object{}
	for _, p := range all {
		if p.Name == "main" || isInternal(p.PkgPath) {
			continue
		}
		for _, name := range p.Types.Scope().Names() {
			if object := p.Types.Scope().Lookup(name); object.Exported() {
				objects[qualified(object)] = object
			}
		}
	}
	a := &api{facts: map[string][]string{}, typeNames: map[*types.TypeName]string{}, synonyms: map[string]string{}}
	for _, name := range slices.Sorted(maps.Keys(objects)) {
		if target := definedType(objects[name]); target != nil {
			if a.typeNames[target] == "" {
				a.typeNames[target] = name
			}
			a.synonyms[name] = a.typeNames[target]
		}
	}
	for name, object := range objects {
		a.describe(name, object)
	}
	return a, nil
}

func isInternal(path string) bool { return slices.Contains(strings.Split(path, "/"), "internal") }

// isGenerated reports whether a name comes from the protocol, which is reviewed
// as .proto files and may gain methods.
func isGenerated(name string) bool { return strings.HasPrefix(name, "gen/") }

func qualified(object types.Object) string {
	if object.Pkg() == nil {
		return object.Name()
	}
	return strings.TrimPrefix(object.Pkg().Path(), module) + "." + object.Name()
}

// definedType returns the type of this module that object is or is an alias of, or nil.
func definedType(object types.Object) *types.TypeName {
	if _, ok := object.(*types.TypeName); !ok {
		return nil
	}
	named, ok := types.Unalias(object.Type()).(*types.Named)
	if !ok || named.Obj().Pkg() == nil || !strings.HasPrefix(named.Obj().Pkg().Path(), module) {
		return nil
	}
	return named.Obj()
}

var qualifiedName = regexp.MustCompile(`[\w./-]+\.[A-Z]\w*`)

// rename puts a release's fact in terms of today's names for its types.
func (a *api) rename(fact string) string {
	return qualifiedName.ReplaceAllStringFunc(fact, func(name string) string {
		dots := name[:len(name)-len(strings.TrimLeft(name, "."))] // of a variadic parameter
		if today, ok := a.synonyms[name[len(dots):]]; ok {
			return dots + today
		}
		return name
	})
}

// exports returns the names that need review, sorted.
func (a *api) exports() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(a.facts)), isGenerated)
}

// lines returns all facts in the baseline's form.
func (a *api) lines() (lines []string) {
	for _, name := range slices.Sorted(maps.Keys(a.facts)) {
		for _, fact := range a.facts[name] {
			lines = append(lines, name+": "+fact)
		}
	}
	return lines
}

func (a *api) add(name string, words ...string) {
	a.facts[name] = append(a.facts[name], strings.Join(words, " "))
}

func (a *api) describe(name string, object types.Object) {
	t := object.Type()
	switch object := object.(type) {
	case *types.Const:
		a.add(name, "const", a.text(t), "=", object.Val().ExactString())
	case *types.Var:
		a.add(name, "var", a.text(t))
	case *types.Func:
		a.add(name, a.text(t))
	case *types.TypeName:
		a.add(name, "type", a.text(t))
		if definedType(object) != nil {
			a.describeType(name, types.Unalias(t))
		}
	}
}

func (a *api) describeType(name string, t types.Type) {
	if named, ok := t.(*types.Named); ok && named.TypeParams().Len() > 0 {
		a.add(name, "generic", a.typeParams(named.TypeParams()))
	}
	switch underlying := t.Underlying().(type) {
	case *types.Struct:
		a.add(name, "struct")
		a.describeFields(name, underlying, "field")
		if types.Comparable(t) {
			a.add(name, "comparable")
		}
	case *types.Interface:
		a.add(name, "interface")
		// One that programs can implement, or use as a constraint, must not change at all.
		sealed := slices.ContainsFunc(slices.Collect(underlying.Methods()), func(m *types.Func) bool { return !m.Exported() })
		if !sealed && !isGenerated(name) {
			a.add(name, "exactly", a.text(underlying))
		}
	default:
		a.add(name, "defined as", a.text(underlying))
	}
	for _, receiver := range []struct {
		words string
		types.Type
	}{{"method of values", t}, {"method of pointers", types.NewPointer(t)}} {
		for method := range types.NewMethodSet(receiver.Type).Methods() {
			if method.Obj().Exported() {
				a.add(name+"."+method.Obj().Name(), receiver.words, a.text(method.Type()))
			}
		}
	}
}

// describeFields tells fields from promoted ones, which a keyed literal cannot set.
func (a *api) describeFields(name string, s *types.Struct, kind string) {
	for field := range s.Fields() {
		if field.Exported() {
			a.add(name+"."+field.Name(), kind, a.text(field.Type()))
		}
		t := field.Type()
		if pointer, ok := t.(*types.Pointer); ok {
			t = pointer.Elem()
		}
		if inner, ok := t.Underlying().(*types.Struct); ok && field.Embedded() && inner != s {
			a.describeFields(name, inner, "promoted field")
		}
	}
}

// text writes a type without what programs cannot depend on: the names of
// parameters, and the package that defines it.
func (a *api) text(t types.Type) string {
	switch t := types.Unalias(t).(type) {
	case *types.Named:
		name, public := a.typeNames[t.Obj()]
		if !public {
			if name = qualified(t.Obj()); isInternal(name) {
				name = "internal." + t.Obj().Name()
			}
		}
		if t.TypeArgs().Len() > 0 {
			name += "[" + a.list(slices.Collect(t.TypeArgs().Types())) + "]"
		}
		return name
	case *types.Basic:
		return types.Typ[t.Kind()].Name() // byte is uint8
	case *types.TypeParam:
		return fmt.Sprint("T", t.Index())
	case *types.Pointer:
		return "*" + a.text(t.Elem())
	case *types.Slice:
		return "[]" + a.text(t.Elem())
	case *types.Array:
		return fmt.Sprintf("[%d]%s", t.Len(), a.text(t.Elem()))
	case *types.Map:
		return "map[" + a.text(t.Key()) + "]" + a.text(t.Elem())
	case *types.Chan:
		return map[types.ChanDir]string{types.SendRecv: "chan ", types.SendOnly: "chan<- ", types.RecvOnly: "<-chan "}[t.Dir()] + a.text(t.Elem())
	case *types.Signature:
		return a.signature(t)
	case *types.Union:
		var terms []string
		for term := range t.Terms() {
			terms = append(terms, map[bool]string{true: "~"}[term.Tilde()]+a.text(term.Type()))
		}
		return strings.Join(terms, " | ")
	case *types.Struct:
		var fields []string
		for field := range t.Fields() {
			fields = append(fields, field.Name()+" "+a.text(field.Type()))
		}
		return "struct{" + strings.Join(fields, "; ") + "}"
	case *types.Interface:
		var parts []string
		for method := range t.Methods() {
			parts = append(parts, method.Name()+" "+a.text(method.Type()))
		}
		if !t.IsMethodSet() {
			parts = append(parts, a.list(slices.Collect(t.EmbeddedTypes())))
		}
		return "interface{" + strings.Join(parts, "; ") + "}"
	default:
		return t.String()
	}
}

func (a *api) list(list []types.Type) string {
	var texts []string
	for _, t := range list {
		texts = append(texts, a.text(t))
	}
	return strings.Join(texts, ", ")
}

func (a *api) typeParams(params *types.TypeParamList) string {
	if params.Len() == 0 {
		return ""
	}
	var constraints []types.Type
	for param := range params.TypeParams() {
		constraints = append(constraints, param.Constraint())
	}
	return "[" + a.list(constraints) + "]"
}

func (a *api) signature(s *types.Signature) string {
	tuple := func(t *types.Tuple, variadic bool) string {
		var texts []string
		for v := range t.Variables() {
			texts = append(texts, a.text(v.Type()))
		}
		if variadic {
			texts[len(texts)-1] = "..." + strings.TrimPrefix(texts[len(texts)-1], "[]")
		}
		return "(" + strings.Join(texts, ", ") + ")"
	}
	text := "func" + a.typeParams(s.TypeParams()) + tuple(s.Params(), s.Variadic())
	if s.Results().Len() > 0 {
		text += " " + tuple(s.Results(), false)
	}
	return text
}
