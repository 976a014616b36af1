package main

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/rankmesh/rankmesh/client/ddp"
)

// state is all that a step changes. Newcomers copy it, and checkpoints hold it.
type state struct {
	sampler *ddp.Sampler
	model   *model
	loss    float32 // a running mean
	curve   curve
	recipe  recipe
}

// A recipe is what ranks must agree on, beyond the sampler's settings, if they
// are to make the same update from the same gradient.
type recipe struct{ Format, Steps, Inputs, Classes int64 }

// Save implements elastic.State.
func (s *state) Save(w io.Writer) error {
	if err := s.sampler.Save(w); err != nil {
		return err
	}
	for _, part := range append([]any{s.recipe, int64(len(s.curve)), s.curve}, s.numbers()...) {
		if err := binary.Write(w, binary.LittleEndian, part); err != nil {
			return err
		}
	}
	return nil
}

// Load implements elastic.State.
func (s *state) Load(r io.Reader) error {
	if err := s.sampler.Load(r); err != nil {
		return err
	}
	var head struct {
		Recipe  recipe
		Records int64
	}
	if err := binary.Read(r, binary.LittleEndian, &head); err != nil {
		return err
	}
	if head.Recipe != s.recipe {
		return fmt.Errorf("the job was started with %+v, and this process with %+v; "+
			"use the job's --steps, --sharded, --local-steps and --data, or start a new job without its checkpoints", head.Recipe, s.recipe)
	}
	s.curve = make(curve, head.Records)
	for _, part := range append([]any{s.curve}, s.numbers()...) {
		if err := binary.Read(r, binary.LittleEndian, part); err != nil {
			return err
		}
	}
	return nil
}

// numbers lists the parts of the state that have a fixed size.
func (s *state) numbers() []any {
	parts := []any{&s.loss}
	for l, layer := range s.model.layers {
		parts = append(parts, layer.Data, s.model.velocity[l])
	}
	return parts
}
