"""Descriptions of each kind of picture. Through the text tower, they cover styles that no script draws."""

_DESCRIPTIONS = {
    "photo": """
        a photo; a photograph of a person; a portrait photo; a photo of an animal; a photo of food on a plate;
        a landscape photo; a photo of a room; a close-up photo; a macro photo of a flower; a black and white photo;
        an old photograph; a blurry photo; a dark photo taken at night; an aerial photo; a photo of a building;
        a product photo on a white background; a studio photo of an object isolated on white; a cut-out photo of fruit;
        a stock photo of a tool isolated on a white background; a catalogue photo of clothing;
        a photo of a bird isolated on white; a photo of a bottle with a label; a photo of a product in its packaging;
        a photo of a machine part isolated on white; a photo of a watch isolated on white;
        a photo of a coin isolated on white; a photo of a toy isolated on white; a photo of a shoe isolated on white;
        a photo of a ball isolated on white; a photo of a gadget isolated on white; a photo of a planet;
        a photo of a household item isolated on white; a photo of a metal traffic sign isolated on white;
        a photo of a street sign; a photo of a road sign; a photo of a shop sign; a photo of a neon sign;
        a photo of a billboard; a photo of graffiti on a wall; a photo of a t-shirt with a logo;
        a photo of a laptop on a desk; a photo of a television; a photo of a hand holding a phone;
        a photo of an open book on a table; a photo of a whiteboard in an office; a photo of a clock;
        a photo of a clear blue sky; a photo of a small plane in the sky; a photo of clouds; a photo of fog;
        a photo of a snowy field; a photo of a calm sea; a photo of the moon in the night sky; a photo of a sunset;
        a photo of a wall's texture; a photo of wood grain; a photo of fabric; a microscope image; an x-ray;
        a still from a film with subtitles; an oil painting; a watercolour painting of a scene
    """,
    "chart": """
        a chart; a bar chart; a line graph; a pie chart; a scatter plot; a histogram; a box plot; a heat map;
        an area chart; a donut chart; a radar chart; a stock price chart; a candlestick chart; a contour plot;
        a 3d surface plot; a plot of a function with x and y axes; a graph of data; a figure with several plots;
        an excel chart; a chart of statistics with percentages; a time series plot; a data visualization;
        a polar plot; a bubble chart; a gantt chart; a scientific plot of results
    """,
    "diagram": """
        a diagram; a flowchart; a block diagram; a network diagram; a uml class diagram; a sequence diagram;
        a circuit diagram; an architecture diagram; a tree diagram; an organization chart; a mind map; a venn diagram;
        a diagram of boxes and arrows; a graph of nodes and edges; a state machine diagram; a schematic;
        a technical drawing; a floor plan; a labelled diagram from a textbook; a geometry diagram;
        a diagram of a process; a diagram that explains how something works; a chemical structure diagram;
        a diagram of a data structure; a wiring diagram; a schematic map
    """,
    "text": """
        a page of text; a document; a scanned document; a page from a book; a page of a scientific paper;
        a pdf page; a typed letter; a page of a manual; a newspaper article; a printed form; an invoice;
        a scanned receipt; a page of handwriting; a paragraph of text; a resume; a table of contents;
        a page of mathematical formulas; a page of chinese text; a page of arabic text; a slide with bullet points;
        a table of numbers; a legal contract; a title page; black text on a white background
    """,
    "screenshot": """
        a screenshot; a screenshot of a website; a screenshot of a web browser; a screenshot of a desktop;
        a screenshot of a mobile app; a screenshot of a dialog box; a screenshot of a settings window;
        a screenshot of a terminal; a screenshot of a code editor; a screenshot of a spreadsheet;
        a screenshot of a chat; a screenshot of a menu; a software user interface; a screenshot of an error message;
        a screenshot of a login page; a screenshot of a dashboard; a screenshot of a social media post;
        a screenshot of a file manager; a screenshot of a photo editor; a screenshot of an online shop;
        a screenshot of a phone's home screen; a screenshot of an application window; a screenshot of an email
    """,
    "logo": """
        a logo; a company logo; a brand logo; an icon; an app icon; a flat vector icon; a wordmark logo;
        a logo on a white background; a logo on a black background; an emblem; a monogram logo; a mascot logo;
        a sports team logo; a software logo; a badge logo; a pictogram; a line icon; a symbol; an abstract logo;
        a vector logo of an animal; a university crest; a glossy 3d icon; a favicon; a typographic logo
    """,
    "blank": """
        a blank image; a blank white page; a completely black image; a solid colour; an empty image;
        a plain grey background; a solid red background; a solid blue background; a blank sheet of paper;
        a plain gradient background
    """,
}

PROMPTS = {kind: [prompt.strip() for prompt in text.split(";")] for kind, text in _DESCRIPTIONS.items()}
