package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"

	"github.com/gomlx/gomlx/pkg/core/dtypes"
	"github.com/gomlx/gomlx/pkg/core/shapes"
	"github.com/gomlx/gomlx/pkg/core/tensors"
	mlctx "github.com/gomlx/gomlx/pkg/ml/context"
)

const stateVersion = 1

type savedModel struct {
	Version   int
	Variables []savedVariable
}

type savedVariable struct {
	Scope, Name string
	Trainable   bool
	DType       dtypes.DType
	Dimensions  []int
	Data        []byte
}

// Save writes all variables, the optimiser's included. It sorts them, since a
// rank that loaded them made them in another order than one that trained.
func (m *model) Save(w io.Writer) error {
	saved := savedModel{Version: stateVersion}
	byName := func(a, b *mlctx.Variable) int { return cmp.Compare(a.ScopeAndName(), b.ScopeAndName()) }
	for _, v := range slices.SortedFunc(m.vars.IterVariables(), byName) {
		value, err := v.Value()
		if err != nil {
			return err
		}
		s := savedVariable{Scope: v.Scope(), Name: v.Name(), Trainable: v.Trainable, DType: v.DType()}
		s.Dimensions = append(s.Dimensions, v.Shape().Dimensions...)
		if err := value.ConstBytes(func(data []byte) { s.Data = slices.Clone(data) }); err != nil {
			return err
		}
		saved.Variables = append(saved.Variables, s)
	}
	return json.NewEncoder(w).Encode(saved)
}

// Load sets all variables. It creates those that this rank lacks: Adam makes its
// moments in its first update, which a newcomer has not run.
func (m *model) Load(r io.Reader) error {
	var saved savedModel
	if err := json.NewDecoder(r).Decode(&saved); err != nil {
		return fmt.Errorf("reading the model: %w", err)
	}
	if saved.Version != stateVersion {
		return fmt.Errorf("the model was saved in format %d, not %d; use the program that saved it", saved.Version, stateVersion)
	}
	for _, s := range saved.Variables {
		value := tensors.FromShape(shapes.Make(s.DType, s.Dimensions...))
		if err := value.MutableBytes(func(data []byte) { copy(data, s.Data) }); err != nil {
			return err
		}
		v := m.vars.GetVariableByScopeAndName(s.Scope, s.Name)
		if v == nil {
			m.vars.InAbsPath(s.Scope).VariableWithValue(s.Name, value).SetTrainable(s.Trainable)
		} else if !v.Shape().Equal(value.Shape()) {
			return fmt.Errorf("variable %q was saved as %v, but is %v here; use the program that saved it", v.ScopeAndName(), value.Shape(), v.Shape())
		} else if err := v.SetValue(value); err != nil {
			return err
		}
	}
	return nil
}
