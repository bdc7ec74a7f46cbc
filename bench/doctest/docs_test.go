package doctest

import (
	"errors"
	"io/fs"
	"os"
	"strings"
	"testing"
)

func TestDocs(t *testing.T) {
	c := newCompiler(t)

	t.Run("compile", func(t *testing.T) {
		root := os.DirFS("../..")
		pages, err := fs.Glob(root, "docs/*.md")
		if err != nil {
			t.Fatal(err)
		}
		count := 0
		for _, name := range append(pages, "README.md") {
			page, readErr := fs.ReadFile(root, name)
			blocks, err := extract(name, string(page))
			if err := errors.Join(readErr, err); err != nil {
				t.Error(err)
			}
			for _, b := range blocks {
				if err := errors.Join(c.compile(b)...); err != nil {
					t.Error(err)
				}
			}
			count += len(blocks)
		}
		if t.Logf("%d blocks", count); count == 0 {
			t.Error("found no Go blocks")
		}
	})

	t.Run("mistakes are found", func(t *testing.T) {
		for code, want := range map[string]string{
			"x := 1\ntransport.Open()":             "page.md:5:11: transport.Open undefined",
			"weir.New(weir.Config{MaxWait: `5s`})": "page.md:4:31: cannot use",
			"// f is bad.\nfunc f() int {\n}":      "page.md:6:1: missing return",
			"x := )":                               "page.md:4:6: expected operand",
			"nosuch.Call()":                        "page.md:4:1: undefined: nosuch",
		} {
			blocks, err := extract("page.md", "```sh\n```\n```go\n"+code+"\n```\n")
			if err != nil || len(blocks) != 1 {
				t.Fatalf("%q gave %d blocks: %v", code, len(blocks), err)
			}
			if errs := c.compile(blocks[0]); len(errs) != 1 || !strings.HasPrefix(errs[0].Error(), want) {
				t.Errorf("%q gave %v; want %s", code, errs, want)
			}
		}
		if _, err := extract("page.md", "```go\nx := 1\n"); !errors.Is(err, errUnclosed) {
			t.Errorf("an open fence gave %v", err)
		}
	})
}
