// Cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks on.
#include "text/jinja/syntax.h"

#include "base/alloc.h"
#include "base/unicode.h"

#include <ctype.h>
#include <errno.h>
#include <utf8proc.h>

typedef struct {
    Work *work;
    const char *start, *at; // the source ends with a zero byte
    const char *counted;    // how far lines have been counted
    Token *tokens;
    int64_t count, capacity;
} Lexer;

static void count_lines(Lexer *lexer) {
    for (; lexer->counted < lexer->at; lexer->counted++)
        lexer->work->line += *lexer->counted == '\n';
}

static void add(Lexer *lexer, TokenKind kind, Value value) {
    count_lines(lexer);
    lexer->tokens =
        work_grow(lexer->work, lexer->tokens, &lexer->capacity, lexer->count + 1, sizeof(Token));
    lexer->tokens[lexer->count++] = (Token){kind, lexer->work->line, value};
}

static void take(Lexer *lexer, TokenKind kind, int64_t length) {
    add(lexer, kind, value_string((String){lexer->at, length}));
    lexer->at += length;
}

static const char *skip_spaces(const char *at) {
    for (int64_t size = 0; *at; at += size, size = 0)
        if (!python_is_space(utf8_next(at, (int64_t)strnlen(at, 4), &size)))
            break;
    return at;
}

static int32_t read_digits(Lexer *lexer, int most, int base) {
    char digits[9] = {0};
    int count = 0;
    while (count < most && (base == 8 ? *lexer->at >= '0' && *lexer->at <= '7'
                                      : isxdigit((unsigned char)*lexer->at)))
        digits[count++] = *lexer->at++;
    int64_t character = strtoll(digits, NULL, base);
    if ((base == 16 && count < most) || character > 0x10FFFF ||
        !utf8proc_codepoint_valid((int32_t)character))
        work_fail(lexer->work, "a string has an escape that is no character");
    return (int32_t)character;
}

static void read_escape(Lexer *lexer, Writer *writer) {
    static const char letters[] = "ntr\\'\"abfv";
    static const char meanings[] = "\n\t\r\\'\"\a\b\f\v";
    char letter = *lexer->at;
    const char *simple = letter ? strchr(letters, letter) : NULL;
    int hex_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (letter == 'N' || (unsigned char)letter >= 0x80)
        work_fail(lexer->work, "this escape in a string is not supported");
    lexer->at += simple || hex_digits || letter == '\n';
    if (simple)
        writer_add_character(writer, meanings[simple - letters]);
    else if (hex_digits || (letter >= '0' && letter <= '7'))
        writer_add_character(writer,
                             read_digits(lexer, hex_digits ? hex_digits : 3, hex_digits ? 16 : 8));
    else if (letter != '\n')
        writer_add_character(writer, '\\');
}

static void read_string(Lexer *lexer) {
    Writer writer = {lexer->work};
    count_lines(lexer);
    for (char quote = *lexer->at++; *lexer->at != quote;) {
        if (!*lexer->at)
            work_fail(lexer->work, "a string is never closed");
        if (*lexer->at++ == '\\')
            read_escape(lexer, &writer);
        else
            writer_add(&writer, (String){lexer->at - 1, 1});
    }
    lexer->at++;
    add(lexer, TOKEN_CONSTANT, value_string(writer_string(&writer)));
}

static void read_number(Lexer *lexer) {
    char *end = NULL;
    errno = 0;
    Value number = value_integer(strtoll(lexer->at, &end, 10));
    bool has_fraction =
        (end[0] == '.' && isdigit((unsigned char)end[1])) || end[0] == 'e' || end[0] == 'E';
    if (has_fraction && lexer->at[-1] != '.')
        number = (Value){VALUE_FLOAT, .real = strtod(lexer->at, &end)};
    if (errno != 0)
        work_fail(lexer->work, "so large a number is not supported");
    add(lexer, TOKEN_CONSTANT, number);
    lexer->at = end;
}

static void read_token(Lexer *lexer, int *open_brackets) {
    static const char *const pairs[] = {"==", "!=", "<=", ">=", "//", "**"};
    const char *at = lexer->at;
    int64_t length = 1;
    if (*at == '"' || *at == '\'') {
        read_string(lexer);
    } else if (isdigit((unsigned char)*at)) {
        read_number(lexer);
    } else if (isalpha((unsigned char)*at) || *at == '_') {
        while (isalnum((unsigned char)at[length]) || at[length] == '_')
            length++;
        take(lexer, TOKEN_NAME, length);
    } else {
        count_lines(lexer);
        if (!*at || !strchr("+-*/%~[](){}<>=!.:|,", *at))
            work_fail(lexer->work,
                      *at ? "a tag holds an unexpected character" : "a tag is never closed");
        for (int i = 0; i < COUNT_OF(pairs); i++)
            length += at[0] == pairs[i][0] && at[1] == pairs[i][1];
        *open_brackets += (strchr("([{", *at) != NULL) - (strchr(")]}", *at) != NULL);
        take(lexer, TOKEN_SIGN, length);
    }
}

// Steps over a closing sign, if one stands here, and over the white space that goes with it.
static bool read_close(Lexer *lexer, char closer) {
    const char *at = lexer->at;
    char control = *at == '-' || (*at == '+' && closer != '}') ? *at++ : '\0';
    if (at[0] != closer || at[1] != '}')
        return false;
    at += 2;
    lexer->at = control == '-' ? skip_spaces(at) : at + (!control && closer != '}' && *at == '\n');
    return true;
}

// Adds the text up to a tag, less the white space that the tag takes.
static void read_text(Lexer *lexer, const char *tag) {
    const char *text = lexer->at;
    int64_t length = tag - text;
    bool strips_all = *tag && tag[2] == '-';
    bool strips_indent = *tag && tag[1] != '{' && tag[2] != '+';
    int64_t kept = length;
    for (int64_t at = kept; at > 0 && (strips_all || text[at - 1] != '\n') &&
                            python_is_space(utf8_previous(text, &at));)
        kept = at;
    bool at_line_start = text + kept == lexer->start || text[kept - 1] == '\n';
    if (strips_all || (strips_indent && at_line_start))
        length = kept;
    if (length > 0)
        take(lexer, TOKEN_TEXT, length);
    lexer->at = tag;
}

static void read_tag(Lexer *lexer) {
    char opener = lexer->at[1];
    int64_t length = 2 + (lexer->at[2] == '-' || lexer->at[2] == '+');
    if (opener == '#') {
        count_lines(lexer);
        for (lexer->at += length; !read_close(lexer, '#'); lexer->at++)
            if (!*lexer->at)
                work_fail(lexer->work, "a comment is never closed");
        return;
    }
    take(lexer, opener == '{' ? TOKEN_OUTPUT : TOKEN_TAG, length);
    for (int open_brackets = 0;; read_token(lexer, &open_brackets)) {
        lexer->at = skip_spaces(lexer->at);
        if (open_brackets <= 0 && read_close(lexer, opener == '{' ? '}' : '%'))
            break;
    }
    add(lexer, TOKEN_CLOSE, value_string(string_of("the end of the tag")));
}

// Jinja takes every kind of line end as \n, and drops the last.
static const char *clean_source(Work *work, String source) {
    if (utf8_valid_length(source.bytes, source.length) < source.length ||
        memchr(source.bytes, '\0', source.length))
        work_fail(work, "the template is not UTF-8 text");
    char *clean = work_allocate(work, source.length + 1);
    int64_t length = 0;
    for (int64_t at = 0; at < source.length; at++)
        if (source.bytes[at] != '\n' || at == 0 || source.bytes[at - 1] != '\r')
            clean[length++] = source.bytes[at] == '\r' ? '\n' : source.bytes[at];
    clean[length - (length > 0 && clean[length - 1] == '\n')] = '\0';
    return clean;
}

const Token *lexer_run(Work *work, String source) {
    work->line = 1;
    const char *clean = clean_source(work, source);
    Lexer lexer = {work, clean, clean, clean};
    while (*lexer.at) {
        const char *tag = lexer.at;
        while (*tag && !(tag[0] == '{' && tag[1] && strchr("{%#", tag[1])))
            tag++;
        read_text(&lexer, tag);
        if (*tag)
            read_tag(&lexer);
    }
    add(&lexer, TOKEN_END, value_string(string_of("the end of the template")));
    return lexer.tokens;
}
